"""Reports opened in headless Chromium, and what a reader does there."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from benchmarks.report import chromium, wait_until_drawn
from tests.reports import make_report

VIEWS = ("Overview", "Metrics", "Responses", "Prompts", "Config")
MARKUP = (
    "</script><script>window.ran=1</script><!--<script><img src=x.png onerror='window.ran=1'>"
    '<a href="x.html">link</a><b>bold</b><br>&amp; %{y} $x$ ${scripts} \\u003c \u2028 \U0001f600'
)
NAME = "<b>run<br><a href='x.html'>&amp;%{y}"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_report(browser, tmp_path):
    """A page that fails the test if it has an error, or asks for anything but its own file."""
    faults = []

    def open_report(*arguments, at="", address=None, height=1600):
        address = address or make_report(tmp_path, *arguments).as_uri()
        page = stack.enter_context(browser.new_page(viewport={"width": 1400, "height": height}, offline=True))
        page.set_default_timeout(20_000)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url == address.split("#")[0] or faults.append(request.url))
        page.goto(address + at)
        wait_until_drawn(page)
        page.faults = faults
        return page

    with ExitStack() as stack:
        yield open_report
    assert faults == []


def visit(page, view):
    page.get_by_role("link", name=view).click()
    expect(page.locator("nav [aria-current]")).to_have_text(view)
    wait_until_drawn(page)


def chart(page, title):
    return page.locator(".card", has=page.locator("h3", has_text=title)).first.locator(".plot")


def traces(plot):
    return plot.evaluate("plot => plot.data.map(({name, x, y}) => [name, x, y])")


def point_at(page, point):
    """plotly's points lie under the layer that takes the mouse."""
    box = point.bounding_box()
    page.mouse.move(*(place := (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)))
    expect(page.locator(".hoverlayer text").first).to_be_attached()
    return place


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def choose(page, **labels):
    for name, label in labels.items():
        page.get_by_role("combobox", name=name).select_option(label=label)


def chosen(page):
    """What each of the page's menus shows."""
    return page.evaluate("[...document.querySelectorAll('select')].map(menu => menu.selectedOptions[0].text)")
