"""What a report shows and says, in headless Chromium. test_report_state.py tests that it keeps its place."""

import math
from urllib.parse import urlencode

import pytest
import yaml
from playwright.sync_api import expect

from benchmarks.report import wait_until_drawn
from tests.report_pages import MARKUP, NAME, VIEWS, chart, choose, chosen, point_at, texts, traces, visit
from tests.report_pages import browser as browser
from tests.report_pages import open_report as open_report
from tests.reports import response, write_run
from tests.runs import read_lines, write_rows

pytestmark = pytest.mark.stack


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
    choose(page, run="c")
    expect(page.locator(".tally")).to_have_text("2 groups")


def test_smoothing_goes_by_steps_and_can_be_turned_off(open_report, tmp_path):
    lines = [{"step": step, "critic/score/mean": step % 2} for step in range(40)]
    write_rows(tmp_path / "metrics.jsonl", [*lines, {"step": 200, "critic/score/mean": 5}])
    page = open_report(tmp_path)
    (_, _, logged), (_, _, smooth) = traces(chart(page, "Reward"))
    assert logged == [0, 1] * 20 + [5]
    assert [*smooth[:2], smooth[-1]] == pytest.approx([0, 1 / 1.6, 5])
    page.get_by_role("slider").fill("0")
    wait_until_drawn(page)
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
    assert f"Not finite at 2 steps of {NAME}, 2 steps of plain" in texts(page, ".flaw")
    checks = {"Responses": [".response pre", ".field span", ".field pre"], "Prompts": [".moment pre"]}
    for view in VIEWS:
        visit(page, view)
        assert MARKUP in page.locator("main").text_content()
        assert all(shows(selector, text) for selector in checks.get(view, ()))
        assert page.locator("img, main a, main script, br, b:text-is('bold')").count() == 0
    assert page.evaluate("window.ran") is None
    # The same names find their way back from the address.
    visit(page, "Responses")
    page.goto(page.url + "?" + urlencode({"run": NAME, "source": f"{MARKUP} \ufffd"}))
    assert texts(page, ".tally") == ["1 group"] and not texts(page, ".fallbacks")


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
    page = open_report(tmp_path / "dumps", at="#responses")
    assert texts(page, ".prompt .blank") == ["This prompt has 2 images, which the report does not show."]


def write_scores(folder, scores, **fields):
    """`scores` has the groups of each step. A group's later responses are longer."""
    folder.mkdir(parents=True, exist_ok=True)
    for step, groups in scores.items():
        lines = [
            response(step, row, place, score=score, **fields)
            for row, group in enumerate(groups)
            for place, score in enumerate(group)
        ]
        write_rows(folder / f"{step}.jsonl", lines)


def test_the_sentence_on_length_and_score_names_its_steps_and_needs_enough_groups(open_report, tmp_path):
    longer_wins, shorter_wins, equal = [0, 1], [1, 0], [1, 1]
    flat = {step: [equal] for step in range(1, 21)}
    cases = {
        "turning": {step: [longer_wins if step < 4 else shorter_wins] * 5 for step in range(1, 7)},
        "midway": flat | {8: [longer_wins] * 9, 9: [shorter_wins] * 3},
        "scant": flat | {8: [longer_wins], 9: [shorter_wins]},
        "flat": flat,
    }
    for name, scores in cases.items():
        write_scores(tmp_path / name, scores, advantage=0)
    page = open_report(*(tmp_path / name for name in cases), height=300)
    sentences = []
    for name in cases:
        choose(page, run=name)
        sentences += texts(page, ".correlation")
    start = "Within training groups, length and score correlate by"
    assert sentences == [
        f"{start} 1.00 in steps 1 to 2 (10 groups) and by -1.00 in steps 5 to 6 (10 groups).",
        f"{start} 0.50 in steps 8 to 9 (12 groups). Both vary within a group in only 2 of the 20 steps read.",
        "Length and score both vary in only 2 training groups, in steps 8 to 9: too few for a correlation.",
        "No training group is known to vary in both length and score.",
    ]


def test_a_last_value_names_its_step_and_a_prompts_change_compares_like_with_like(open_report, tmp_path):
    folder = write_run(tmp_path / "run", rows=1)
    (folder / "config.yaml").write_text(
        (folder / "config.yaml").read_text() + "  validation_data_dir: run/val\n"
    )
    write_rows(
        folder / "metrics.jsonl", [{"step": n, "critic/score/mean": x} for n, x in enumerate([1, 3, None], 1)]
    )
    write_scores(folder / "rollouts", {1: [[0.5], [None]], 2: [[0.25], [1]], 3: [[None]]})
    write_scores(folder / "val", {0: [[0]]})
    page = open_report(folder, height=200)
    assert texts(page, ".tile")[0] == "Reward3at step 2, +2 since step 1"
    assert texts(page, ".final")[0] == "3 at step 2"
    visit(page, "Prompts")
    choose(page, order="Most improved")
    assert texts(page, ".item div") == ["4\xd7 · training steps 1 → 20.5 → 0.25", "2\xd7 · training step 21"]
    visit(page, "Responses")
    choose(page, filter="Scores are equal")
    assert texts(page, ".tally") == ["0 groups"]


def test_the_highest_and_lowest_scores_are_those_of_single_responses(open_report, tmp_path):
    write_scores(tmp_path / "dumps", {1: [[None, None], [-1, -1, -1], [-9, -9, 5], [2, 2, 2], [-12, 3, 3]]})
    page = open_report(tmp_path / "dumps", at="#responses")
    for order, rows in (("Lowest score", "42130"), ("Highest mean", "31420"), ("Highest score", "24310")):
        choose(page, order=order)
        assert texts(page, ".item p") == [f"Question {row}" for row in rows]
    assert texts(page, ".item b")[0] == "best 5" and texts(page, ".score") == ["5", "-9", "-9"]


def test_a_click_on_a_chart_opens_that_steps_responses(open_report, tmp_path):
    for name in "ab":
        folder = write_run(tmp_path / "sweep" / name)
    (folder / "config.yaml").write_text(
        (folder / "config.yaml").read_text() + "  validation_data_dir: run/val\n"
    )
    (folder / "val").mkdir()
    write_rows(folder / "val/2.jsonl", [response(2, row, 0, data_source=f"set/{row}") for row in range(2)])
    metrics = [{"step": n, "critic/score/mean": 1, "val-core/set/1/acc/mean@1": n} for n in (1, 2, 3)]
    write_rows(folder / "metrics.jsonl", metrics)
    page = open_report(tmp_path / "sweep", at="#overview?search.responses=at+1")

    def click(title, point):
        wait_until_drawn(page)
        page.mouse.click(*point_at(page, chart(page, title).locator(".point").nth(point)))
        expect(page.locator("nav [aria-current]")).to_have_text("Responses")
        shown = [*chosen(page)[:-2], *texts(page, ".tally, .fallbacks [role]"), page.input_value("input")]
        page.go_back()
        return shown

    # The search stays, unless it hides the whole step.
    assert click("Reward", 0) == ["a", "Training", "Step 1", "2 groups", "at 1"]
    assert click("Reward", 4) == ["b", "Training", "Step 2", "2 groups", ""]
    assert click("Time by phase", 2) == ["a", "Training", "Step 3", "2 groups", ""]
    assert click("Validation", 1) == ["b", "Validation", "Step 2", "set/1", "1 group", ""]
    visit(page, "Metrics")
    page.get_by_role("searchbox").fill("val-core")
    expect(page.locator(".plot")).to_have_count(1)
    nearest = "The page has no validation responses of this run at step 3. Showing step 2, the nearest."
    assert click("val-core", 2) == ["b", "Validation", "Step 2", "set/1", nearest, "1 group", ""]


def test_an_episode_is_a_conversation_of_plain_text(open_report, tmp_path):
    prompt = [{"role": "user", "content": "Look it up."}]
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"word": "owl"}'}}
    messages = [
        *prompt,
        {"role": "assistant", "content": None, "reasoning_content": "A bird?", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": MARKUP},
        {"role": "assistant", "content": [{"type": "text", "text": "It hoots."}]},
    ]
    episode = {"messages": messages, "sequences": [{}, {}], "cohort/episode": {"ending": "turn_limit"}}
    folder = write_run(tmp_path / "run", steps=1)
    write_rows(
        folder / "rollouts/1.jsonl", [response(1, 0, 1, raw_prompt=prompt, **episode), response(1, 1, 0)]
    )
    page = open_report(folder)
    visit(page, "Responses")
    page.get_by_role("searchbox").fill("OWL")
    expect(page.locator(".tally")).to_have_text("1 group")
    assert texts(page, ".block span") == ["thinking", "call find", "result find", "assistant"]
    assert texts(page, ".block pre") == ["A bird?", '{"word": "owl"}', MARKUP, "It hoots."]
    assert texts(page, "mark") == ["owl"] and texts(page, ".response .badge") == ["Turn limit"]
    assert "2 sequences" in texts(page, ".note")[0] and texts(page, ".chip") == ["acc 1"]
    assert page.locator("img, main a, main script").count() == 0 and page.evaluate("window.ran") is None
