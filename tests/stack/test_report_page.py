"""Reports in headless Chromium."""

import math
from contextlib import ExitStack

import pytest
import yaml
from playwright.sync_api import expect

from benchmarks.report import chromium, wait_until_drawn
from tests.reports import make_report, response, write_run
from tests.runs import read_lines, write_rows

pytestmark = pytest.mark.stack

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

    def open_report(*arguments):
        address = make_report(tmp_path, *arguments).as_uri()
        page = stack.enter_context(browser.new_page(viewport={"width": 1400, "height": 1600}, offline=True))
        page.set_default_timeout(20_000)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url == address or faults.append(request.url))
        page.goto(address)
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


def test_a_reader_goes_from_the_curves_to_a_group_and_follows_its_prompt(open_report, tmp_path):
    folder = write_run(tmp_path / "run", dumps="run/rollouts")
    (folder / "config.yaml").write_text(
        (folder / "config.yaml").read_text() + "  validation_data_dir: run/val\n"
    )
    (folder / "val").mkdir()
    write_rows(folder / "val/0.jsonl", [response(0, 1, 0, response_ended=False)])
    write_rows(folder / "warnings.jsonl", [{"step": 2, "name": "flat", "text": "Mind this."}])
    page = open_report(folder)
    assert texts(page, ".warning") == ["Step 2Mind this."] and not texts(page, ".gaps")
    assert traces(chart(page, "Reward")) == [["Reward", [1, 2, 3], [0.125, 0.25, 0.375]]]
    assert texts(page, ".phase") == ["Sampling75.0%9 s", "Actor update25.0%3 s"]
    dots = chart(page, "Reward against length")
    assert traces(dots)[0][1:] == [[10, 11] * 6, [0, 0.25] * 2 + [0, 0.5] * 2 + [0, 0.75] * 2]

    page.mouse.click(*point_at(page, dots.locator(".point").nth(5)))
    expect(page.locator(".prompt h3")).to_contain_text("Step 2")
    page.get_by_label("step").select_option(label="All steps")
    page.get_by_role("searchbox").fill("1 TO 1 at 3")
    expect(page.locator(".tally")).to_have_text("1 group")
    assert texts(page, ".response pre") == ["Answer 1 to 1 at 3", "Answer 0 to 1 at 3"]
    assert texts(page, ".response .facts b") == ["0.75", "+0.5", "11", "0", "-0.5", "10"]
    assert texts(page, "mark") == ["1 to 1 at 3"] and texts(page, ".chip") == ["acc 1", "acc 0"]
    page.get_by_label("filter").select_option(label="Scores are equal")
    expect(page.locator(".tally")).to_have_text("0 groups")
    page.get_by_label("filter").select_option(label="Scores differ")

    page.get_by_text("Follow this prompt").click()
    expect(page.locator(".prompt h3")).to_have_text("toy · seen 4 times")
    wait_until_drawn(page)
    means = [trace for trace in traces(chart(page, "Score by step")) if trace[0]]
    assert means == [["validation", [0], [0]], ["training", [1, 2, 3], [0.125, 0.25, 0.375]]]
    assert texts(page, ".moment pre") == ["Answer 0 to 1 at 0", "Answer 1 to 1 at 3", "Answer 0 to 1 at 3"]
    assert texts(page, ".moment .badge") == ["Cut off"]
    page.mouse.click(*point_at(page, chart(page, "Score by step").locator(".point").nth(-2)))
    expect(page.locator(".moment pre").last).to_have_text("Answer 0 to 1 at 2")

    visit(page, "Metrics")
    assert set(read_lines(folder / "metrics.jsonl")[0]) - {"step"} <= set(texts(page, "h3 span"))


def test_a_sweeps_table_sorts_and_its_curves_are_overlaid(open_report, tmp_path):
    for name, steps, lr in (("a", 2, 1e-5), ("b", 3, 2e-6), ("c", 1, 1e-4)):
        write_run(tmp_path / "sweep" / name, steps, lr=lr)
    (tmp_path / "sweep/a_failed").mkdir()
    (tmp_path / "sweep/a_failed/.lock").touch()
    page = open_report(tmp_path / "sweep")
    for column, order in (("lr", "bac"), ("lr", "cab"), ("Reward final", "bac")):
        page.get_by_role("button", name=column).click()
        assert texts(page, ".runs td:first-child") == [*order, "a_failed"]
    assert [(name, x) for name, x, _ in traces(chart(page, "Reward"))] == [
        ("a", [1, 2]),
        ("b", [1, 2, 3]),
        ("c", [1]),
    ]
    page.get_by_role("checkbox", name="b", exact=True).uncheck()
    wait_until_drawn(page)
    assert [trace[0] for trace in traces(chart(page, "Reward"))] == ["a", "c"]
    visit(page, "Responses")
    page.get_by_role("combobox", name="run").select_option(label="b")
    expect(page.locator(".tally")).to_have_text("6 groups")


def test_smoothing_goes_by_steps_and_can_be_turned_off(open_report, tmp_path):
    lines = [{"step": step, "critic/score/mean": step % 2} for step in range(40)]
    write_rows(tmp_path / "metrics.jsonl", [*lines, {"step": 200, "critic/score/mean": 5}])
    page = open_report(tmp_path)
    (_, _, logged), (_, _, smooth) = traces(chart(page, "Reward"))
    assert logged == [0, 1] * 20 + [5]
    assert [*smooth[:2], smooth[-1]] == pytest.approx([0, 1 / 1.6, 5])
    page.get_by_role("slider").fill("0")
    assert [y for _, _, y in traces(chart(page, "Reward"))] == [logged]


def test_markup_stays_text_everywhere(open_report, tmp_path):
    text = f"{MARKUP} \ud800"
    for name, key in ((NAME, MARKUP), ("plain", "other")):
        folder = write_run(tmp_path / "sweep" / name, steps=1)
        (folder / "config.yaml").write_text(
            (folder / "config.yaml").read_text() + yaml.safe_dump({MARKUP: key})
        )
        names = [
            text,
            "__proto__",
            *("timing_s/gen", f"timing_s/{MARKUP}"),
            f"val-core/{MARKUP}/acc/mean@1",
            f"reward/{text}/mean",
        ]
        values = ((1, 1), (2, None), (3, math.nan), (4, 2))
        write_rows(
            folder / "metrics.jsonl", [{"step": step, **dict.fromkeys(names, x)} for step, x in values]
        )
        write_rows(folder / "warnings.jsonl", [{"step": None, "name": text, "text": text}])
        fields = dict.fromkeys(["input", "output", "gts", "uid", "data_source", text], text)
        fields |= {"extra_info": {text: text}, "raw_prompt": [{"role": text, "content": text}]}
        write_rows(
            folder / "rollouts/1.jsonl",
            [response(1, 0, 0, **fields), response(1, 0, 1, **fields, score=None)],
        )
    page = open_report(tmp_path / "sweep")

    def shows(selector, expected):
        # As code units, since half of a pair does not survive the way here.
        units = page.locator(selector).first.evaluate(
            "e => e.textContent.split('').map(c => c.charCodeAt(0))"
        )
        return b"".join(unit.to_bytes(2) for unit in units) == expected.encode("utf-16-be", "surrogatepass")

    for title, label in (("Validation", NAME), ("Time by phase", MARKUP)):
        point_at(page, chart(page, title).locator(".point").first)
        expect(chart(page, title).locator(".hoverlayer")).to_contain_text(label)
    assert shows(".warning span", text) and shows(".runs td", NAME) and shows(".runs td.code", MARKUP)
    assert "Not finite at 4 steps" in texts(page, ".flaw")
    checks = {"Responses": [".response pre", ".field span", ".field pre"], "Prompts": [".moment pre"]}
    for view in VIEWS:
        visit(page, view)
        assert MARKUP in page.locator("main").text_content()
        assert all(shows(selector, text) for selector in checks.get(view, ()))
        assert page.locator("img, main a, main script, br, b:text-is('bold')").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_pages_policy_refuses_other_scripts_and_files(open_report, tmp_path):
    page = open_report(write_run(tmp_path / "run"))
    refused = page.evaluate("""() => new Promise((done) => {
      const seen = [];
      const see = (event) => seen.push(event.effectiveDirective) === 3 && done(seen);
      addEventListener("securitypolicyviolation", see);
      setTimeout(done, 10000, seen);
      document.body.append(Object.assign(document.createElement("script"), {textContent: "window.ran = 1"}));
      new Image().src = "report.png";
      fetch("report.html").catch(() => {});
    })""")
    assert sorted(refused) == ["connect-src", "img-src", "script-src-elem"] and not page.evaluate(
        "window.ran"
    )
    page.close()
    page.faults.clear()


def test_a_partial_or_sampled_report_says_so_in_the_page(open_report, tmp_path):
    (tmp_path / "empty").mkdir()
    page = open_report(tmp_path / "empty")
    for view in VIEWS:
        visit(page, view)
        expect(page.locator(".gaps")).to_contain_text("This report is partial.The folder is empty")
        expect(page.locator(".card.empty")).to_be_visible()
    page = open_report(write_run(tmp_path / "run", rows=20), "--max-mb", 0.005)
    visit(page, "Responses")
    expect(page.locator(".sampled")).to_contain_text("of the 60 training groups")


def test_a_prompt_says_that_it_has_images(open_report, tmp_path):
    lines = [response(1, 0, 0) | {"cohort/image_checksums": ["0000000a", "0000000b"]}]
    (tmp_path / "dumps").mkdir()
    write_rows(tmp_path / "dumps/1.jsonl", lines)
    page = open_report(tmp_path / "dumps")
    page.evaluate("go('responses')")
    assert texts(page, ".prompt .blank") == ["This prompt has 2 images, which the report does not show."]
