"""Opens the HTML report in Chromium, and works its controls."""

import pytest
from made_up import export


@pytest.fixture(scope="module")
def browser():
    # `consumers` imports conftest, which loads this file, so an import at the top would be circular.
    import consumers

    with consumers.chromium() as opened:
        yield opened


@pytest.fixture
def open_page(browser):
    """Opens a page. The test fails if the page requests another URL, logs, throws or opens a dialog."""
    tabs, problems = [], []

    def open_page(path, width=1200, **settings):
        def check_request(request):
            if request.url != path.as_uri():
                problems.append(request.url)

        tab = browser.new_page(viewport={"width": width, "height": 900}, offline=True, **settings)
        tabs.append(tab)
        tab.on("request", check_request)
        for event in ("pageerror", "console", "dialog"):
            tab.on(event, lambda what: problems.append(str(what)))
        tab.goto(path.as_uri())
        return tab

    yield open_page
    for tab in tabs:
        tab.close()
    assert not problems


@pytest.fixture
def show(open_page, tmp_path):
    """Exports a trace, and opens its page."""

    def show(trace, *arguments, **settings):
        return open_page(export(trace, "html", tmp_path / "report.html", *arguments), **settings)

    return show


def press(page, name, within="body"):
    page.locator(within).get_by_role("button", name=name, exact=True).dispatch_event("click")


def timeline_point(page, fraction):
    chart = page.locator("#timeline .u-over")
    chart.scroll_into_view_if_needed()
    box = chart.bounding_box()
    return box["x"] + fraction * box["width"], box["y"] + 50


def select(page, start, end):
    """Drags between two fractions of the timeline's width."""
    page.mouse.move(*timeline_point(page, start))
    page.mouse.down()
    page.mouse.move(*timeline_point(page, end))
    page.mouse.up()
