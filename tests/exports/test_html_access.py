"""The page by keyboard, by touch, on a phone and in the dark."""

import re

import made_up
import pytest
from harness import TESTS
from made_up import report
from pages import press, timeline_point

from tracer.reports.parts.text import size

LONG = "/mnt/shared/" + "experiments/" * 30 + "train.py"
DEEP = TESTS / "corpus/traces/contended/trainer_with_a_hook.data"
RANKS = TESTS / "corpus/traces/time/one_rank_logs_histograms.data"

# Lists the text that reaches beyond the screen, or beyond an element that hides what overflows it.
CUT_TEXT = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), cut = [];
  while (walker.nextNode()) {
    const text = walker.currentNode, range = document.createRange();
    range.selectNodeContents(text);
    let edge = innerWidth;
    for (let each = text.parentElement; each; each = each.parentElement) {
      if (getComputedStyle(each).overflowX !== "visible") edge = Math.min(edge, each.getBoundingClientRect().right);
    }
    const mayBeCut = text.parentElement.closest("#flame") && !/:\\d/.test(text.data);
    if (!mayBeCut && range.getBoundingClientRect().right > edge + 1) cut.push(text.data);
  }
  return cut;
}"""
# Gives the contrast of WCAG for each piece of text that can be read.
CONTRASTS = """() => {
  const light = (colour) => {
    const linear = colour.match(/[\\d.]+/g).map((n) => n / 255)
      .map((c) => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
  };
  const behind = (each) => {
    const colour = getComputedStyle(each).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(each.parentElement) : colour;
  };
  const hasText = (each) => [...each.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
  const shown = [...document.body.querySelectorAll("*")]
    .filter((each) => hasText(each) && each.checkVisibility() && !each.disabled);
  return shown.map((each) => {
    const style = getComputedStyle(each), ratio = light(style.color) / light(behind(each));
    return [Math.max(ratio, 1 / ratio) * style.opacity, each.textContent];
  });
}"""


@pytest.fixture
def job(tmp_path):
    return made_up.job(tmp_path / "job.data")


def focused(page):
    return page.evaluate("document.activeElement.title || document.activeElement.id")


def test_the_keyboard_chooses_a_moment_and_a_range(show, job):
    page = show(job)
    page.focus("#timeline")
    for key in ("Home", "PageDown", "PageDown", "ArrowRight"):
        page.keyboard.press(key)
    assert page.inner_text("#selection").endswith("live at 0.41 s")
    press(page, "Allocated")
    for key in ("Shift+PageDown", "Shift+PageDown", "Shift+ArrowLeft"):
        page.keyboard.press(key)
    allocated = report("stat", job, "--since", "0.415", "--until", "0.815", "--device", "cpu")["allocated_bytes"]
    assert page.inner_text("#selection") == f"{size(allocated)} allocated from 0.41 s to 0.81 s"
    assert focused(page) == "timeline"


def test_a_finger_chooses_a_moment_and_a_range(show, job):
    page = show(job, width=390, has_touch=True)
    page.touchscreen.tap(*timeline_point(page, 0.5))
    assert re.search(r"at (1\.9|2\.0)\d s$", page.inner_text("#selection"))
    screen = page.context.new_cdp_session(page)
    for kind, fraction in (("touchStart", 0.25), ("touchMove", 0.5), ("touchMove", 0.75), ("touchEnd", None)):
        points = [dict(zip("xy", timeline_point(page, fraction), strict=True))] if fraction else []
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_selector("#selection:has-text('the most from')")
    assert page.evaluate("[explorer.first, explorer.last]") == pytest.approx([100, 300], abs=3)


def test_the_focus_survives_a_zoom_and_a_sort(show, job):
    page = show(job)
    page.focus("#flame button[tabindex='0']")
    for key in ("ArrowDown", "ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
    frame = focused(page)
    for key in ("Enter", "Escape"):
        page.keyboard.press(key)
        assert focused(page) == frame == page.inner_text("#frame").replace(" · ", "  ·  ")
    page.locator("#ops").get_by_role("button", name="Calls").focus()
    page.keyboard.press("Enter")
    assert page.inner_text("#ops th[aria-sort] :focus") == "Calls"


def test_the_figures_of_a_focused_frame_are_in_view_and_do_not_hide_it(show):
    page = show(DEEP)
    page.set_viewport_size({"width": 1200, "height": 300})
    press(page, "Allocated")
    page.focus("#flame button[tabindex='0']")
    for _ in range(20):
        page.keyboard.press("ArrowDown")
        frame, figures = (page.locator(each).bounding_box() for each in ("#flame :focus", "#frame"))
        assert 0 <= frame["y"] <= figures["y"] - frame["height"] and figures["y"] + figures["height"] <= 301


def test_nothing_is_cut_on_a_phone(show, tmp_path):
    for trace in (made_up.job(tmp_path / "long.data", file=LONG), DEEP, RANKS):
        page = show(trace, width=390)
        page.evaluate("document.querySelector('details').open = true")
        assert page.evaluate(CUT_TEXT) == [] and page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_long_path_keeps_its_file_and_line_and_is_found_as_it_is_spelled(show, tmp_path):
    page = show(made_up.job(tmp_path / "long.data", file=LONG))
    for part in ("#findings", "#legend", "#leaks", "#flame"):
        assert "/train.py:2 in step" in page.inner_text(part)
    page.fill("#search", page.inner_text("#leaks td b"))
    assert page.locator("#flame .match").all_inner_texts() == ["…/train.py:2 in step"]


def test_the_flame_graph_is_drawn_again_at_a_new_width(show, job):
    page = show(job, width=390)
    labelled = "[...document.querySelectorAll('#flame button')].filter((each) => each.textContent.includes(':')).length"
    before = page.evaluate(labelled)
    page.set_viewport_size({"width": 1400, "height": 900})
    page.wait_for_selector("#flame button:text-is('job.py:1 in step')")
    assert page.evaluate(labelled) > before


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_a_contrast_of_four_and_a_half(show, tmp_path, scheme):
    page = show(made_up.job(tmp_path / "sampled.data", weight=41), color_scheme=scheme)
    page.fill("#search", "job.py:1")
    page.locator("#flame button", has_text="<module>").click()
    contrasts = page.evaluate(CONTRASTS)
    assert len(contrasts) > 50 and [each for each in contrasts if each[0] < 4.5] == []
