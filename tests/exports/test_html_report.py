"""The page, in Chromium."""

import consumers
import made_up
import pytest
from made_up import ESCAPED, MS, STEPS, command, export, report

from tracer.reports.parts.text import duration, size


@pytest.fixture(scope="module")
def tab():
    with consumers.chromium() as browser:
        yield browser.new_page(viewport={"width": 1200, "height": 900}, offline=True)


@pytest.fixture
def show(tab, tmp_path):
    """Opens a trace's page. It may ask for nothing else, and log nothing."""
    path, problems = tmp_path / "report.html", []
    listeners = {
        "request": lambda request: request.url == path.as_uri() or problems.append(request.url),
        **{event: lambda what: problems.append(str(what)) for event in ("pageerror", "console", "dialog")},
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def show(trace, *arguments):
        tab.goto(export(trace, "html", path, *arguments).as_uri())
        return tab

    yield show
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not problems


@pytest.fixture
def job(tmp_path):
    return made_up.job(tmp_path / "job.data")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).dispatch_event("click")


def select(page, start, end):
    """Fractions of the timeline's width."""
    box = page.locator("#timeline .u-over").bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + 50)
    page.mouse.up()


def test_the_page_opens_with_the_verdict_and_the_leaks_of_leaks(show, job):
    page, (leak,) = show(job), report("leaks", job)["sites"]
    assert page.inner_text("h1").startswith("Leak: 1 line keeps")
    assert page.inner_text("#parts").startswith("Host memory grew by")
    assert page.inner_text("h1") in command("leaks", "-i", job)
    assert f"job.py:2 in step gains {size(leak['bytes_per_second'])}/s" in page.inner_text("#worst")
    assert all(words in page.inner_text("#leaks") for words in (size(leak["live_bytes"]), "step(2)", "step[*]"))
    assert page.inner_text("#ops tbody tr").split("\t")[:3] == ["step_op", str(STEPS), duration(STEPS * 8 * MS)]
    assert all(words in page.inner_text("#legend") for words in ("job.py:2 in step", "RSS", "steps"))
    assert page.is_hidden("#estimate")


def test_the_flame_graph_follows_the_measure_and_the_selection(show, job):
    page, cpu = show(job), ("--device", "cpu")

    def total():
        return page.inner_text("#selection b")

    assert total() == size(report("peak", job)["bytes"])
    expected = {
        "Leaked": size(STEPS << 16),
        "CPU time": duration(STEPS * 10 * MS),
        "Op time": duration(STEPS * 10 * MS),
        "Allocated": size(report("stat", job, *cpu)["allocated_bytes"]),
    }
    for measure, amount in expected.items():
        press(page, measure)
        assert total() == amount
    select(page, 0.7375, 0.2375)
    assert total() == size(report("stat", job, "--since", "0.95", "--until", "2.95", *cpu)["allocated_bytes"])
    press(page, "Live")
    assert total() == size(report("peak", job, "--since", "0.95", "--until", "2.95")["bytes"])
    # The shared block has lost its first mapping by now, and stays with that line.
    select(page, 0.6125, 0.6125)
    assert total() == size(report("peak", job, "--since", "2.45", "--until", "2.45")["bytes"])
    assert page.get_by_title("488.3 KiB").filter(has_text="step job.py:4").count() == 1
    press(page, "By category")
    assert "parameter\n3.0 MiB" in page.inner_text("#legend")
    press(page, "Everything")
    press(page, "cuda:1")
    assert total() == "4.0 KiB"


def test_the_flame_graph_zooms_and_searches(show, job):
    page = show(job)
    page.fill("#search", "JOB.py:2 ")
    assert page.inner_text("#matched").startswith(f"{size(STEPS << 16)} matches")
    box = page.locator("#flame .match")
    box.click()
    assert box.bounding_box()["width"] == page.locator("#flame").bounding_box()["width"]
    assert "job.py:1" not in page.inner_text("#flame")
    page.keyboard.press("Escape")
    assert "job.py:1" in page.inner_text("#flame")


def test_estimates_are_marked(show, tmp_path):
    page = show(made_up.job(tmp_path / "sampled.data", weight=41))
    assert page.is_visible("#estimate") and page.inner_text("#selection b").startswith("~")


def test_a_recording_of_clock_samples_alone_shows_cpu_time(show, tmp_path):
    page = show(made_up.job(tmp_path / "cpu.data", memory=False, ops=False))
    assert page.inner_text("#timeline-title") == "CPU time"
    assert page.inner_text("#selection b") == duration(STEPS * 10 * MS)


def test_hostile_names_stay_text(show, tmp_path):
    page = show(made_up.hostile(tmp_path / "hostile.data"))
    for part in ("#worst", "#legend", "#flame", "#leaks", "#ops", "#text"):
        assert ESCAPED in page.text_content(part)
    assert page.locator("img").count() == 0


def test_an_empty_trace_gives_a_page_that_says_so(show, tmp_path):
    page = show(made_up.empty(tmp_path / "empty.data"))
    assert page.is_visible("#nothing") and page.is_hidden("#timeline")


def test_a_sprawling_trace_gives_a_small_page_with_the_same_totals(show, tmp_path, monkeypatch):
    """With the limits lowered, so that a quick trace exceeds them."""
    monkeypatch.setattr("tracer.analysis.memory.history._MOST_GROUPS", 400)
    monkeypatch.setattr("tracer.reports.exports.page.charts._BUDGET", 200_000)
    trace = made_up.sprawling(tmp_path / "large.data", stacks=500, blocks=20_000, depth=5)
    page = show(trace)
    assert (tmp_path / "report.html").stat().st_size < 350_000
    assert "[smaller stacks]" in page.inner_text("#flame")
    sums = page.evaluate("['live', 'allocated'].map((series) => totalOf(data.devices[0].rows, series))")
    assert (max(sums[0]), sum(sums[1])) == (report("peak", trace)["bytes"], report("stat", trace)["allocated_bytes"])
