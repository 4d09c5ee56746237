"""A report keeps the reader's place: in the address, between runs and tabs, and through a redraw."""

from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from benchmarks.report import wait_until_drawn
from tests.report_pages import MARKUP, VIEWS, chart, choose, chosen, texts, traces, visit
from tests.report_pages import browser as browser
from tests.report_pages import open_report as open_report
from tests.reports import groups_in, make_report, response, write_run
from tests.runs import write_rows

pytestmark = pytest.mark.stack

# All that a reader sees, but for what plotly draws.
VIEW = """() => {
  const copy = document.querySelector("main").cloneNode(true);
  copy.querySelectorAll(".plot").forEach((plot) => plot.remove());
  const all = (selector) => [...document.querySelectorAll(selector)];
  const controls = all("select, input").map((control) => [control.value, control.checked]);
  return [copy.textContent, controls, all("[aria-current]").map((current) => current.textContent)];
}"""


@pytest.fixture
def sweep(tmp_path):
    """Run `c` is the best, is unfinished, stops at step 2, has two prompts, and alone has `only/c`."""
    for name, lr in (("a", 1e-6), ("b", 1e-5)):
        write_run(tmp_path / "sweep" / name, steps=3, rows=40, lr=lr)
    folder = write_run(tmp_path / "sweep/c", steps=2, finished=False)
    write_rows(
        folder / "metrics.jsonl", [{"step": n, "critic/score/mean": 9, "only/c": 1} for n in range(40)]
    )
    return tmp_path / "sweep"


def search(page, text):
    page.get_by_role("searchbox").fill(text)
    page.wait_for_function(
        "text => document.querySelector('nav a').hash.includes(text)", arg=urlencode({"": text})
    )


def focused(page):
    return page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent")


def test_every_control_is_undone_by_back_and_redone_by_forward_reload_and_another_window(open_report, sweep):
    page = open_report(sweep, height=250)
    actions = [
        lambda: page.get_by_role("button", name="lr").click(),
        lambda: page.get_by_role("button", name="lr").click(),
        lambda: page.get_by_role("slider").fill("0.2"),
        lambda: page.get_by_role("checkbox", name="c", exact=True).uncheck(),
        lambda: choose(page, run="b"),
        lambda: visit(page, "Metrics"),
        lambda: search(page, "gen"),
        lambda: visit(page, "Config"),
        lambda: choose(page, scope="All keys"),
        lambda: search(page, "optim"),
        lambda: visit(page, "Prompts"),
        lambda: choose(page, order="Most improved"),
        lambda: search(page, "Question 1"),
        lambda: page.locator(".item").nth(3).click(),
        lambda: choose(page, left="Step 2 · training · mean 0.25"),
        lambda: choose(page, right="Step 1 · training · mean 0.125"),
        lambda: visit(page, "Responses"),
        lambda: page.get_by_text("Show more").click(),
        lambda: choose(page, step="Step 2"),
        lambda: choose(page, filter="Scores differ"),
        lambda: choose(page, order="Highest score"),
        lambda: search(page, "to 2"),
        lambda: page.locator(".item").nth(4).click(),
    ]
    views = [page.evaluate(VIEW)]
    for action in actions:
        action()
        views.append(page.evaluate(VIEW))
        assert views[-1] != views[-2]
    for view in reversed(views[:-1]):
        page.go_back()
        assert page.evaluate(VIEW) == view
    for view in views[1:]:
        page.go_forward()
        assert page.evaluate(VIEW) == view
    page.reload()
    assert page.evaluate(VIEW) == views[-1]
    # The one address also holds the other tabs, with their searches.
    other = open_report(address=page.url, height=250)
    assert other.evaluate(VIEW) == views[-1]
    for tab, place in (("Overview", 5), ("Metrics", 7), ("Config", 10), ("Prompts", 16)):
        visit(other, tab)
        assert other.evaluate(VIEW) == views[place]


def test_a_zoom_is_in_the_address_and_a_double_click_only_undoes_it(open_report, tmp_path):
    page = open_report(write_run(tmp_path / "run", steps=9), at="#metrics?search.metrics=critic")

    def ranges():
        wait_until_drawn(page)
        return page.locator(".plot").evaluate(
            "({_fullLayout: drawn}) => [...drawn.xaxis.range, ...drawn.yaxis.range]"
        )

    whole, box = ranges(), page.locator(".nsewdrag").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(x - 70, y - 40)
    page.mouse.down()
    page.mouse.move(x + 70, y + 40, steps=2)
    page.mouse.up()
    page.wait_for_url("**zoom*")
    zoomed = ranges()
    assert whole[0] < zoomed[0] < zoomed[1] < whole[1]
    page.go_back()
    assert ranges() == whole
    page.go_forward()
    page.reload()
    assert ranges() == zoomed
    page.mouse.move(x, y)
    expect(page.locator(".hoverlayer text").first).to_be_attached()
    page.mouse.dblclick(x, y)
    page.wait_for_timeout(400)
    assert page.url.endswith("#metrics?search.metrics=critic") and ranges() == whole


def test_typing_and_arrow_keys_make_one_entry_in_the_history_and_keep_the_focus(open_report, sweep):
    page = open_report(sweep, at="#responses", height=600)
    entries = page.evaluate("history.length")
    page.get_by_role("searchbox").press_sequentially("to  at")
    for _ in range(3):
        page.keyboard.press("ArrowLeft")
    expect(page.locator(".tally")).to_have_text("0 groups")
    page.keyboard.type("17")
    expect(page.locator(".tally")).to_have_text("3 groups")
    page.locator(".item").first.focus()
    for key in ("ArrowDown", "ArrowDown", "ArrowDown", "ArrowUp"):
        page.keyboard.press(key)
    assert focused(page).startswith("Step 2") and "Step 2" in texts(page, ".prompt h3")[0]
    page.wait_for_url("**search.responses=to+17+at&group=2-*")
    assert page.evaluate("history.length") == entries + 2


def test_a_redraw_keeps_the_focus_and_the_scroll_positions(open_report, sweep):
    page = open_report(sweep, height=400)
    for control, key in (
        (page.get_by_role("button", name="lr"), "Enter"),
        (page.get_by_role("checkbox", name="c", exact=True), "Space"),
        (page.get_by_role("combobox", name="run"), "ArrowDown"),
        (page.get_by_role("link", name="Prompts"), "Enter"),
        (page.get_by_role("combobox", name="left"), "ArrowDown"),
        (page.get_by_role("link", name="Responses"), "Enter"),
        (page.get_by_role("combobox", name="order"), "ArrowDown"),
    ):
        before = page.url
        control.press(key)
        expect(control).to_be_focused()
        assert page.url != before
    # Where a control goes, the focus moves to what it brought.
    page.get_by_text("Show more").press("Enter")
    expect(page.locator(".item").nth(100)).to_be_focused()
    page.locator(".item").nth(110).click()
    page.evaluate("scrollTo(0, 40)")
    scrolled = "[scrollY, document.querySelector('.list').scrollTop]"
    before = page.evaluate(scrolled)
    choose(page, run="a")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(scrolled) == before and min(before) > 0
    page.get_by_text("Follow this prompt").press("Enter")
    expect(page.locator(".item.chosen")).to_be_focused()
    expect(page.locator(".item.chosen")).to_be_in_viewport()

    visit(page, "Metrics")
    page.evaluate("scrollTo(0, 500)")
    visit(page, "Config")
    assert page.evaluate("scrollY") == 0
    page.go_back()
    page.wait_for_function("() => scrollY === 500")
    page.reload()
    page.wait_for_function("() => scrollY === 500")


def test_a_link_to_an_item_far_down_draws_its_part_of_the_list(open_report, tmp_path):
    folder = write_run(tmp_path / "run", steps=1, rows=350)
    far = groups_in(make_report(tmp_path, folder))[260]["prompt"]
    page = open_report(folder, at=f"#responses?group=1-{far}", height=600)
    expect(page.locator(".item.chosen")).to_be_in_viewport()
    for button, rows, row in (("Show more", range(200, 350), 300), ("Show earlier", range(100, 350), 199)):
        page.get_by_text(button).press("Enter")
        assert texts(page, ".item p") == [f"Question {row}" for row in rows]
        assert focused(page).endswith(f"Question {row}") and texts(page, ".chosen p") == ["Question 260"]


def test_another_run_is_shown_at_the_same_place_or_says_how_near(open_report, sweep):
    write_rows(sweep / "b/rollouts/3.jsonl", [response(3, row, i) for row in (7, 5, 1) for i in range(2)])
    page = open_report(sweep, at="#responses?step=3&filter=differ&order=highest&search.responses=answer")
    page.locator(".item").nth(1).click()

    def place():
        return [*chosen(page)[2:], *texts(page, ".item.chosen p, .fallbacks [role] div")]

    same = ["Step 3", "Scores differ", "Highest score", "Question 1"]
    choose(page, run="b")
    assert place() == same
    choose(page, run="c")
    assert place() == [
        *("Step 2", "Scores differ", "Highest score"),
        "The page has no training responses of this run at step 3. Showing step 2, the nearest.",
        "The chosen group is not in this list. Showing its prompt at step 2.",
        "Question 1",
    ]
    choose(page, run="a")
    assert place() == same and page.input_value("input") == "answer"
    page.get_by_text("Follow this prompt").click()
    choose(page, left="Step 2 · training · mean 0.25")
    choose(page, run="c")
    assert place() == [*["Step 2 · training · mean 0.25"] * 2, "Question 1"]


def test_a_hidden_run_stays_out_everywhere(open_report, sweep):
    page = open_report(sweep, at="#overview?run=c", height=700)
    assert texts(page, ".gaps") and texts(page, ".best") == ["9", "9"]
    page.get_by_role("checkbox", name="c", exact=True).uncheck()
    assert not texts(page, ".best") and "Time and length of a" in texts(page, "h2")
    for view in VIEWS:
        visit(page, view)
        assert texts(page, "nav option, .legend > span") == ["a", "b"]
        assert not texts(page, ".gaps, .fallbacks") and texts(page, "header .badge") == ["2 of 3 runs"]
        if view in ("Overview", "Metrics"):
            assert [name for name, *_ in traces(chart(page, ""))] == ["a", "b"]
            assert "only" not in texts(page, "h2")
    page.goto(f"{page.url}&hide=a&hide=b")
    assert texts(page, ".empty") == ["Every run is hidden. Tick one in the overview's table."]
    visit(page, "Overview")
    page.get_by_role("checkbox", name="b", exact=True).check()
    assert chosen(page) == ["b"]


def test_a_stale_or_edited_address_says_what_it_could_not_show(open_report, sweep):
    page = open_report(sweep, height=250)
    file = page.url
    wrong = {
        "overview": ["run", "hide", "sort", "direction", "smoothing", "zoom.time", "more.gaps", MARKUP],
        "responses": ["kind", "step", "source", "filter", "order", "group", "more.group"],
        "prompts": ["prompt.order", "prompt", "left", "right"],
        "config": ["keys"],
    }
    for tab, names in wrong.items():
        page.goto(f"{file}#{tab}")
        usual = page.evaluate(VIEW)
        for name in names:
            page.goto(f"{file}#{tab}?{urlencode({name: MARKUP})}")
            (notice,) = texts(page, ".fallbacks [role] div")
            assert f"“{MARKUP[:60]}…”" in notice or f"The chosen {name} is not in this list" in notice
            page.get_by_text("Dismiss").dispatch_event("click")
            assert page.evaluate(VIEW) == usual
    for address, words in (
        ("respons%es?=&%", "There is no tab “respons%es”"),
        ("responses?step=-1", "step “-1” is ignored"),
        (f"responses?search.responses={'x' * 70_000}", "over 5,000 characters"),
        ("config?run=c&hide=c", "The comparison has no run “c”. Showing “a”."),
    ):
        page.goto(f"{file}#{address}")
        assert words in texts(page, ".fallbacks")[0]
    page.goto(f"{file}#responses?{urlencode({'search.responses': MARKUP})}")
    assert page.input_value("input") == MARKUP and page.evaluate("window.ran") is None
