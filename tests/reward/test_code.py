"""The code rule, against a stand-in that answers as Sandbox Fusion's /run_code does.

The stand-in runs these tests' own programs, and never a model's.
"""

import json
import subprocess
import sys
from contextlib import closing

import pytest

from reward.errors import RewardError
from reward.records import DataRow, Sample
from reward.remote import client
from reward.rules.code_tests import DATA_SOURCES, find_code, read_tests
from reward.rules.sandbox import MAX_REPLY_BYTES, SandboxSettings
from reward.rules.source import RuleSource
from tests.reward.examples import values
from tests.reward_server import RewardServer, remote, reply
from tests.runs import chat_row, write_rows
from tests.trainer.planning import planner_of
from trainer import check

DOUBLING = {"inputs": ["1\n", "2\n"], "outputs": ["2\n", "4"]}


def result(status, run_status, stdout="", return_code=0):
    run = {
        "status": run_status,
        "execution_time": 0.1,
        "return_code": return_code,
        "stdout": stdout,
        "stderr": "",
    }
    return reply(
        body={"status": status, "message": "", "compile_result": None, "run_result": run, "files": {}}
    )


class SandboxServer(RewardServer):
    def answer(self, route, body):
        if route != "/run_code":
            return reply(404, {"detail": "Not Found"})
        command = [sys.executable, "-I", "-S", "-c", body["code"]]
        done = subprocess.run(command, input=body["stdin"], capture_output=True, text=True, timeout=60)
        return result("Failed" if done.returncode else "Success", "Finished", done.stdout, done.returncode)


@pytest.fixture
def server(cleanup):
    return cleanup.enter_context(SandboxServer(""))


@pytest.fixture
def rules(server, cleanup):
    def build(rule=None, has_url=True, **settings):
        keys = remote(server.address, "", batch_size=1, max_reply_bytes=MAX_REPLY_BYTES, **settings)
        sandbox = SandboxSettings(keys, 256, 3) if has_url else None
        source = RuleSource.named(rule, sandbox, num_workers=1, timeout=60)
        return cleanup.enter_context(closing(source))

    return build


def programs(*codes, truth=DOUBLING, data_source="taco"):
    row = DataRow(data_source, "Double it.", json.dumps(truth), {}, "train.jsonl row 1")
    return [Sample(row, text := f"Here:\n```python\n{code}\n```", text) for code in codes]


def test_the_score_is_the_share_of_tests_that_pass(rules, server):
    samples = programs("print(2 * int(input()))", "print(2)", "print(2); exit(1)", "")
    maths = Sample(DataRow("openai/gsm8k", "", "7", {}, "row 2"), "#### 7", "#### 7")
    scores = rules().score([*samples, maths])
    assert values(scores) == [1, 0.5, 0, 0, 1]
    assert [score.parts["all_passed"] for score in scores[:4]] == [True, False, False, False]
    bodies = [request.body for request in server.requests]
    assert len(bodies) == 6
    expected = {"language": "python", "stdin": "1\n", "run_timeout": 3, "memory_limit_MB": 256}
    assert expected | {"code": "\nprint(2)\n"} in bodies


def test_a_function_is_called_with_each_tests_arguments(rules):
    truth = {"fn_name": "pair", "inputs": ['"a"\n2', ["b", 1]], "outputs": ['["aa", 2]', [["b", 1]]]}
    method = (
        "class Solution:\n  def pair(self, s, n) -> List[Any]:\n    print(s, end='')\n    return [s * n, n]"
    )
    plain = "from __future__ import annotations\ndef pair(s, n):\n  return s, floor(n)"
    assert values(rules("code").score(programs(method, plain, "exit()", truth=truth, data_source="x"))) == [
        1,
        0.5,
        0,
    ]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("```python\na\n```\n```python\nb\n```\n```\noutput\n```", "\nb\n"),
        ("```\na\n```", "\na\n"),
        ("```text\na\n```", "a\n"),
        ("```python3\ncut off", "\ncut off"),
        ("print(1)", None),
    ],
)
def test_the_last_python_block_is_the_program(text, code):
    assert find_code(text) == code


def test_only_the_first_ten_tests_count():
    tests = read_tests({"inputs": [["1", "2"]] * 12, "outputs": [3] * 12})
    assert [(test.stdin, test.expected) for test in tests] == [("1\n2", "3")] * 10


@pytest.mark.parametrize(
    "truth",
    [
        "print(1)",
        {"inputs": [], "outputs": []},
        {"inputs": ["1"], "outputs": []},
        {"inputs": ["1"], "outputs": [None]},
        {"inputs": ["one"], "outputs": ["1"], "fn_name": "f"},
        {"inputs": [""], "outputs": [""], "assert_case": ["assert f()"]},
    ],
)
def test_a_row_without_usable_tests_is_refused(rules, truth):
    with pytest.raises(RewardError, match="row 1: the code rule cannot use"):
        rules().check([programs("", truth=truth)[0].data_row])


@pytest.mark.parametrize("data_source", DATA_SOURCES)
def test_without_a_sandbox_code_is_refused_and_never_run(rules, tmp_path, data_source):
    samples = programs(f"open({str(tmp_path / 'ran')!r}, 'w')", data_source=data_source)
    for use in (lambda source: source.check([samples[0].data_row]), lambda source: source.score(samples)):
        with pytest.raises(RewardError, match=r"reward\.sandbox_fusion\.url"):
            use(rules(has_url=False))
    assert not (tmp_path / "ran").exists()


def test_a_program_that_is_slow_or_floods_its_output_is_only_wrong(rules, server):
    server.faults += [
        result("Failed", "TimeLimitExceeded", "2", None),
        result("Success", "Finished", "\0" * 2**20),
    ]
    assert values(rules().score(programs("pass"))) == [0]


@pytest.mark.parametrize(
    "fault",
    [
        reply(body={"status": "SandboxError", "message": "no space", "run_result": None}),
        result("Failed", "Error"),
        reply(body={"status": "Failed", "run_result": None}),
        reply(504),
    ],
)
def test_a_fault_of_the_sandbox_is_a_failure_of_that_response(rules, server, fault):
    server.faults += [fault, *[result("Success", "Finished", "2")] * 3]
    assert values(rules(max_concurrency=1).score(programs("first", "second"))) == [None, 0.5]


def test_a_fault_of_the_sandbox_is_tried_again(rules, server, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 0)
    server.faults.append(reply(body={"status": "SandboxError", "message": "no space"}))
    assert values(rules(max_retries=1).score(programs("print(2 * int(input()))"))) == [1]


def test_a_sandbox_on_which_nothing_passes_is_refused_at_start(rules, server):
    rules().check([])
    server.faults.append(result("Failed", "Finished", "", 137))
    with pytest.raises(RewardError, match="memory_limit_mb"):
        rules().check([])


def test_a_check_tries_the_sandbox_and_makes_up_no_reference(train, server, capsys):
    train.use_defaults("FN.path")
    rows = (
        chat_row(i, data_source="apps", reward_model={"ground_truth": json.dumps(DOUBLING)}) for i in range(4)
    )
    arguments = train.arguments(f"data.train_files={write_rows('code.jsonl', rows)}")
    assert check.main(arguments) == 1 and "reward.sandbox_fusion.url" in capsys.readouterr().err
    assert check.main([*arguments, f"reward.sandbox_fusion.url={server.address}"]) == 0
    out, err = capsys.readouterr()
    assert "'apps': a program that crashes 0;" in out and "reference" not in err


@pytest.mark.parametrize(
    "section", ["reward.sandbox_fusion", "reward_model.sandbox_fusion", "sandbox_fusion"]
)
def test_verls_keys_reach_the_sandbox(train, server, section):
    train.use_defaults("FN.path")
    planner = planner_of(
        train, f"{section}.url=http://{server.address}/run_code", f"{section}.memory_limit_mb=77"
    )
    with planner.stack:
        assert values(planner.reward.score(programs("print(2)")).scores) == [0.5]
    assert server.requests[0].body["memory_limit_MB"] == 77
