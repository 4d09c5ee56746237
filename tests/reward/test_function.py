import json
import sys
import textwrap

import pytest

from reward.errors import RewardError
from reward.function import FunctionReward
from reward.records import Answer, Question, Score

ARGUMENTS = "data_source, solution_str, ground_truth, extra_info"
both_kinds = pytest.mark.parametrize("define", ["def", "async def"])


@pytest.fixture
def load(tmp_path):
    def load(source, name="compute_score", **kwargs):
        (tmp_path / "reward.py").write_text(textwrap.dedent(source))
        return FunctionReward(str(tmp_path / "reward.py"), name, kwargs)

    return load


def answers(*texts):
    return [
        Answer(Question("mine", "prompt", {"n": [1]}, {"tags": ["a"]}, f"train.jsonl row {row}"), text, "raw")
        for row, text in enumerate(texts, 1)
    ]


def returning(expression):
    imports = "import decimal, fractions, numpy, torch"
    return f"{imports}\ndef compute_score({ARGUMENTS}):\n    return {expression}\n"


@both_kinds
def test_the_function_gets_the_row_and_its_kwargs(load, define):
    reward = load(f"{define} compute_score(**seen): return dict(seen, score=0)", scale=2)
    seen = {"data_source": "mine", "ground_truth": {"n": [1]}, "extra_info": {"tags": ["a"]}, "scale": 2}
    assert reward.score(answers("hello")) == [Score(0.0, {**seen, "solution_str": "hello", "score": 0.0})]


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
def test_every_kind_of_number_is_a_score(load, expression, value):
    (bare,) = load(returning(expression)).score(answers("a"))
    assert json.dumps([bare.value, bare.parts]) == json.dumps([float(value), {"acc": float(value)}])
    assert load(returning(f"{{'score': {expression}}}")).score(answers("a")) == [
        Score(value, {"score": value})
    ]


def test_parts_become_plain_json(load):
    parts = (
        "'ok': numpy.bool_(True), 'rows': torch.ones(2), 'deep': {1: (numpy.int64(2), {'b', 'a'})}, "
        "'pred': None, 'ratio': numpy.nan, 'other': range(2)"
    )
    (score,) = load(returning(f"{{'score': 1, {parts}}}")).score(answers("a"))
    assert json.dumps(score.parts) == (
        '{"score": 1.0, "ok": true, "rows": [1.0, 1.0], "deep": {"1": [2, ["a", "b"]]}, '
        '"pred": null, "ratio": null, "other": "range(0, 2)"}'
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
def test_a_bad_return_value_is_never_a_score(load, expression, cause):
    reward = load(returning(f"1 if solution_str == 'good' else {expression}"))
    with pytest.raises(RewardError, match=rf"compute_score .*line 2\) returned .*{cause}.*jsonl row 2"):
        reward.score(answers("good", "bad"))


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
        reward.score(answers("good", "bad", "good"))


def test_a_long_cause_is_one_short_printable_line(load):
    reward = load("def compute_score(**_): raise ValueError('\\x1b[2J\\n' * 9999)")
    with pytest.raises(RewardError) as raised:
        reward.score(answers("a"))
    assert str(raised.value).isprintable()
    assert len(str(raised.value)) < 700


def test_a_function_cannot_change_the_row(load):
    reward = load(f"""
        def compute_score({ARGUMENTS}):
            return ground_truth["n"].pop() + len(extra_info["tags"].pop())
    """)
    assert [score.value for score in reward.score(answers("a") * 3)] == [2, 2, 2]


def test_async_calls_overlap_within_a_bound_and_keep_their_order_and_loop(load):
    reward = load("""
        import asyncio
        running, loops = set(), set()
        async def compute_score(solution_str, **_):
            loops.add(asyncio.get_running_loop())
            running.add(solution_str)
            overlap = len(running)
            await asyncio.sleep(0.01 / (1 + int(solution_str)))
            running.remove(solution_str)
            return {"score": int(solution_str), "overlap": overlap, "loops": len(loops)}
    """)
    for _ in range(2):
        scores = reward.score(answers(*map(str, range(100))))
        assert [score.value for score in scores] == list(range(100))
        assert max(score.parts["overlap"] for score in scores) == 64
        assert scores[-1].parts["loops"] == 1


def test_an_async_failure_does_not_wait_for_the_other_calls(load):
    reward = load("""
        import asyncio
        async def compute_score(solution_str, **_):
            await asyncio.sleep(int(solution_str))
    """)
    with pytest.raises(RewardError, match=r"returned None for train\.jsonl row 2"):
        reward.score(answers("600", "0"))


@pytest.mark.parametrize("call", ["judge()", "asyncio.run(judge())"])
def test_a_plain_function_may_wrap_an_async_one(load, call):
    reward = load(f"import asyncio\nasync def judge(): return 3\ndef compute_score(**_): return {call}")
    assert [score.value for score in reward.score(answers("a", "b"))] == [3, 3]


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
    assert reward.score(answers("a"))[0].value == 3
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
    ],
)
def test_an_unusable_file_fails_at_construction(load, source, kwargs, message):
    with pytest.raises(RewardError, match=message):
        load(source, **kwargs)


def test_a_missing_file_names_the_key(tmp_path):
    with pytest.raises(RewardError, match=r"absent\.py.*custom_reward_function\.path"):
        FunctionReward(str(tmp_path / "absent.py"), "compute_score", {})
