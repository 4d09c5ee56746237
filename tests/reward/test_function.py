import json
import re
import sys
from contextlib import closing

import pytest

from reward.errors import RewardError
from reward.functions.source import FunctionReward
from reward.records import Failure, Score
from tests.reward.examples import make_samples, values

ARGUMENTS = "data_source, solution_str, ground_truth, extra_info"
LISTS = "data_sources, solution_strs, ground_truths, extra_infos"
both_kinds = pytest.mark.parametrize("define", ["def", "async def"])


@pytest.fixture(scope="module")
def evaluator(tmp_path_factory):
    """Returns the value of the response as an expression. Shared, because torch is slow to import."""
    file = tmp_path_factory.mktemp("evaluator") / "reward.py"
    file.write_text(
        "import decimal, enum, fractions, gc, numpy, random, torch\n"
        "gc.freeze()  # For a quick exit.\n"
        f"def compute_score({ARGUMENTS}): return eval(solution_str)\n"
    )
    with closing(
        FunctionReward(str(file), "compute_score", {}, batched=False, num_workers=1, timeout=60)
    ) as reward:
        yield reward


@both_kinds
def test_the_function_gets_the_row_and_its_kwargs(load, define):
    reward = load(f"{define} compute_score(**seen): return dict(seen, score=0)", scale=2)
    seen = {"data_source": "mine", "ground_truth": {"n": [1]}, "extra_info": {"tags": ["a"]}, "scale": 2}
    assert reward.score(make_samples("hello")) == [
        Score(0.0, {**seen, "solution_str": "hello", "score": 0.0})
    ]


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("0", 0),
        ("-1.5", -1.5),
        ("True", 1),
        ("False", 0),
        ("numpy.float32(0.5)", 0.5),
        ("numpy.bool_(True)", 1),
        ("numpy.array([2])", 2),
        ("torch.tensor(0.5, dtype=torch.bfloat16, requires_grad=True)", 0.5),
        ("fractions.Fraction(1, 4)", 0.25),
        ("decimal.Decimal('0.5')", 0.5),
    ],
)
def test_every_kind_of_number_is_a_score(evaluator, expression, value):
    (bare,) = evaluator.score(make_samples(expression))
    assert json.dumps([bare.value, bare.parts]) == json.dumps([float(value), {"acc": float(value)}])
    assert evaluator.score(make_samples(f"{{'score': {expression}}}")) == [Score(value, {"score": value})]


def test_components_become_plain_json(evaluator):
    parts = (
        "'ok': numpy.bool_(True), 'rows': torch.ones(2), 'deep': {1: (numpy.int64(2), {'b', 'a'})}, "
        "'pred': None, 'ratio': numpy.nan, 'other': range(2), "
        "'kind': enum.StrEnum('Kind', 'good').good, 'rank': enum.IntEnum('Rank', 'top').top"
    )
    (score,) = evaluator.score(make_samples(f"{{'score': 1, {parts}}}"))
    assert json.dumps(score.parts) == (
        '{"score": 1.0, "ok": true, "rows": [1.0, 1.0], "deep": {"1": [2, ["a", "b"]]}, '
        '"pred": null, "ratio": null, "other": "range(0, 2)", "kind": "good", "rank": 1}'
    )


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("None", "None"),
        ("float('nan')", "nan"),
        ("-numpy.inf", "-inf"),
        ("torch.tensor(float('nan'))", "nan"),
        ("10**400", "1000"),
        ("'1.0'", "'1.0'"),
        ("[1.0]", r"\[1.0\]"),
        ("torch.ones(2)", "tensor"),
        ("{'reward': 1}", "without \"score\".*'reward'"),
        ("{'score': None}", '"score" is None'),
        ("{'score': float('inf')}", '"score" is inf'),
    ],
)
def test_a_bad_return_value_is_never_a_score(evaluator, expression, cause):
    good, bad = evaluator.score(make_samples("1", expression))
    assert good.value == 1
    assert re.search(rf"compute_score .*line 3\) returned .*{cause}.*jsonl row 2", bad.message)


def test_each_call_is_seeded_by_its_sample(evaluator):
    draws = "{'score': 0, 'python': random.random(), 'numpy': numpy.random.rand(), 'torch': torch.rand(())}"
    first, second = evaluator.score(samples := make_samples(draws, draws))
    assert evaluator.score(samples[::-1]) == [second, first]
    assert all(first.parts[name] != second.parts[name] for name in ("python", "numpy", "torch"))


@both_kinds
@pytest.mark.parametrize(
    ("statement", "cause"), [("json.loads('x')", "JSONDecodeError: Expecting"), ("sys.exit(0)", "SystemExit")]
)
def test_an_exception_names_the_function_line_row_and_cause(load, define, statement, cause):
    reward = load(f"""\
        import json, sys
        {define} compute_score({ARGUMENTS}):
            if solution_str == "bad":
                {statement}
            return 1
    """)
    with pytest.raises(RewardError, match=rf"compute_score .*reward\.py, line 4.*jsonl row 2: {cause}"):
        reward.score(make_samples("good", "bad", "good"), fail_fast=True)


def test_a_long_cause_is_one_short_printable_line(evaluator):
    with pytest.raises(RewardError, match="ValueError") as raised:
        evaluator.score(
            make_samples("(_ for _ in ()).throw(ValueError('\\x1b[2J\\n' * 9999))"), fail_fast=True
        )
    assert str(raised.value).isprintable()
    assert len(str(raised.value)) < 700


def test_a_function_cannot_change_the_row(load):
    reward = load(f"""
        def compute_score({ARGUMENTS}):
            return ground_truth["n"].pop() + len(extra_info["tags"].pop())
    """)
    assert [score.value for score in reward.score(make_samples("a") * 3)] == [2, 2, 2]


def test_async_calls_overlap_within_a_bound_and_keep_their_order_and_loop(load):
    reward = load("""
        import asyncio
        running, loops, full = set(), set(), asyncio.Event()
        async def compute_score(solution_str, **_):
            loops.add(asyncio.get_running_loop())
            running.add(solution_str)
            overlap = len(running)
            if overlap == 64:
                full.set()
            await full.wait()
            await asyncio.sleep(0.01 / (1 + int(solution_str)))
            running.remove(solution_str)
            return {"score": int(solution_str), "overlap": overlap, "loops": len(loops)}
    """)
    scores = [score for _ in range(2) for score in reward.score(make_samples(*map(str, range(100))))]
    assert values(scores) == 2 * list(range(100))
    assert max(score.parts["overlap"] for score in scores) == 64
    assert scores[-1].parts["loops"] == 1


def test_an_async_failure_does_not_wait_for_the_other_calls(load):
    reward = load("""
        import asyncio
        async def compute_score(solution_str, **_):
            await asyncio.sleep(int(solution_str))
    """)
    with pytest.raises(RewardError, match=r"returned None for train\.jsonl row 2"):
        reward.score(make_samples("600", "0"), fail_fast=True)


@pytest.mark.parametrize("call", ["judge()", "asyncio.run(judge())"])
def test_a_plain_function_may_wrap_an_async_one(load, call):
    reward = load(f"import asyncio\nasync def judge(): return 3\ndef compute_score(**_): return {call}")
    assert [score.value for score in reward.score(make_samples("a", "b"))] == [3, 3]


def test_the_file_runs_as_it_would_in_a_script(load, tmp_path):
    (tmp_path / "early_sibling.py").write_text("VALUE = 1")
    (tmp_path / "late_sibling.py").write_text("VALUE = 2")
    package, search_path = sys.modules["reward"], list(sys.path)
    reward = load("""
        from __future__ import annotations
        import dataclasses, pathlib, pickle
        import early_sibling

        @dataclasses.dataclass
        class Total:
            value: int

        def compute_score(**_):
            import late_sibling
            assert pathlib.Path(__file__).with_name("late_sibling.py").exists()
            return pickle.loads(pickle.dumps(Total(early_sibling.VALUE + late_sibling.VALUE))).value

        if __name__ == "__main__":
            raise SystemExit("for the command line only")
    """)
    assert reward.score(make_samples("a"))[0].value == 3
    assert sys.modules["reward"] is package
    assert sys.path == search_path


@pytest.mark.parametrize(
    ("source", "kwargs", "message"),
    [
        ("def grade(**_): ...", {}, r"no function compute_score \(it defines: grade\).*function\.name"),
        ("compute_score = 1", {}, "no function compute_score"),
        ("x = 1\ndef compute_score(:", {}, "SyntaxError.*line 2"),
        ("x = 1\nimport not_installed", {}, "line 2.*ModuleNotFoundError.*not_installed"),
        ("raise SystemExit", {}, "line 1.*SystemExit"),
        ("def compute_score(data_source, solution_str, ground_truth): ...", {}, "argument 'extra_info'"),
        (f"def compute_score({ARGUMENTS}, scale): ...", {}, "'scale'.*reward_kwargs"),
        (f"def compute_score({ARGUMENTS}, scale=1): ...", {"scael": 2}, "argument 'scael'"),
        ("def compute_score(**_): ...", {"ground_truth": 1}, "reward_kwargs sets ground_truth"),
        ("import os\nos._exit(3)", {}, "Cannot load.*exit status 3"),
        (f"def compute_score({LISTS}): ...", {}, r"takes lists.*reward\.reward_manager\.name=batch"),
        (f"def compute_score({ARGUMENTS}): ...", {"batched": True}, r"takes one.*manager\.name=naive"),
        ("", {"section": "reward.sources.a"}, r"reward\.sources\.a\.custom_reward_function\.name"),
    ],
)
def test_an_unusable_file_fails_at_construction(load, source, kwargs, message):
    with pytest.raises(RewardError, match=message):
        load(source, **kwargs)


def test_a_missing_file_names_the_key(tmp_path):
    with pytest.raises(RewardError, match=r"absent\.py.*custom_reward_function\.path"):
        FunctionReward(
            str(tmp_path / "absent.py"), "compute_score", {}, batched=False, num_workers=1, timeout=9
        )


@both_kinds
def test_a_batched_function_gets_all_samples_in_one_call(load, define):
    source = f"""
        {define} compute_score({LISTS}, scale):
            sizes = [truth["n"].pop() * len(solution_strs) * scale for truth in ground_truths]
            seen = [data_sources, solution_strs, extra_infos[2]]
            return [sizes[0], None, {{"score": sizes[2], "seen": seen}}]
    """
    reward = load(source, batched=True, num_workers=2, scale=10)
    first, second, third = reward.score(make_samples("a") * 2 + make_samples("c"))
    assert first == Score(30, {"acc": 30})
    assert "returned None for train.jsonl row 1" in second.message
    assert third.parts == {"score": 30, "seen": [["mine"] * 3, ["a", "a", "c"], {"tags": ["a"]}]}
    assert reward.score([]) == []


def test_a_batch_result_must_have_one_item_for_each_sample(load):
    reward = load(
        "import numpy\ndef compute_score(solution_strs, **_): return eval(solution_strs[0])", batched=True
    )
    for result in ("(1, 0)", "numpy.array([1, 0])"):
        assert values(reward.score(make_samples(result, ""))) == [1, 0]
    for result, description in [
        ("[1]", "1 results"),
        ("[1] * 3", "3 results"),
        ("1.0", "1.0"),
        ("{0: 1, 1: 1}", "{0"),
    ]:
        with pytest.raises(RewardError, match=f"returned {description}.* for 2 responses"):
            reward.score(make_samples(result, ""))
    failures = reward.score(make_samples("1 / 0", ""))
    assert [type(failure) for failure in failures] == [Failure] * 2
    assert "batch that starts at train.jsonl row 1: ZeroDivisionError" in failures[1].message


def test_the_function_has_a_scripts_surroundings(load, tmp_path, monkeypatch, capfd):
    (tmp_path / "library").mkdir()
    (tmp_path / "library" / "on_the_path.py").write_text("VALUE = 1")
    (tmp_path / "library" / "bonus.txt").write_text("20")
    (tmp_path / "reward").mkdir()
    (tmp_path / "reward" / "__init__.py").write_text("VALUE = 4000")
    monkeypatch.syspath_prepend(tmp_path / "library")
    monkeypatch.chdir(tmp_path / "library")
    monkeypatch.setenv("BONUS", "300")
    reward = load("""
        import os, sys, on_the_path, reward
        log, calls = open("calls.txt", "w"), []
        def compute_score(solution_str, **_):
            calls.append(solution_str)
            print("scoring", solution_str)
            log.write(solution_str)
            assert not {"torch", "numpy", "ray", "trainer", "pytest"} & sys.modules.keys()
            total = on_the_path.VALUE + int(open("bonus.txt").read()) + int(os.environ["BONUS"])
            return (total + reward.VALUE) * len(calls)
    """)
    assert values(reward.score(make_samples("a")) + reward.score(make_samples("b"))) == [4321, 8642]
    assert capfd.readouterr().out == "scoring a\nscoring b\n"
    reward.close()
    assert (tmp_path / "library" / "calls.txt").read_text() == "ab"


def test_the_function_may_use_alarms_and_processes_of_its_own(load):
    reward = load("""
        import multiprocessing, signal, subprocess, time

        def double(number):
            return 2 * number

        def compute_score(solution_str, **_):
            if solution_str == "alarm":
                signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.01)
                    while True:
                        time.sleep(0.01)
                except ZeroDivisionError:
                    return 1
            if solution_str == "program":
                child = subprocess.Popen(["sleep", "600"])
                child.terminate()
                return child.wait()
            if solution_str == "terminate":
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
                child.start()
                child.terminate()
                child.join()
                return child.exitcode
            with multiprocessing.get_context(solution_str).Pool(1) as pool:
                return pool.apply(double, (21,))
    """)
    results = reward.score(make_samples("alarm", "program", "terminate", "fork", "spawn"), fail_fast=True)
    assert values(results) == [1, -15, -15, 42, 42]
