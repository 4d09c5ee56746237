"""Functions written for TRL get what its GRPOTrainer gives them, and their results mean the same."""

import math
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from reward.errors import RewardError
from reward.functions.source import FunctionReward
from reward.mix import Mix
from reward.records import DataRow, Sample
from reward.terms import Term
from tests.reward.examples import values

ECHO = """
def compute_score(completions, trainer_state, log_extra, log_metric, **lists):
    seen = {"completions": completions, **lists, "state": vars(trainer_state)}
    log_extra("seen", [seen] * len(completions))
    return [0] * len(completions)
"""


def group(number, *texts, chat=True, **columns):
    prompt = [{"role": "user", "content": f"Q{number}"}] if chat else f"Q{number}"
    row = DataRow("unknown", prompt, None, {}, f"train_data, row {number}", columns=columns)
    return [Sample(row, text, "raw", token_ids=list(text.encode()), group=number) for text in texts]


def mix(*sources, weights=(1, 1), on_failure="stop"):
    terms = [Term(source, f"f{i}", weights[i]) for i, source in enumerate(sources)]
    return Mix(terms, on_failure=on_failure, max_failure_ratio=0, overlong=None, missing_eos_penalty=0)


def score_in_trl(functions, samples):
    """Each sample's reward from each function, by `GRPOTrainer`'s own method. NaN stands for None."""
    import torch
    from trl import GRPOTrainer

    logged = defaultdict(list)
    trainer = SimpleNamespace(
        accelerator=SimpleNamespace(device=torch.device("cpu"), is_main_process=True),
        args=SimpleNamespace(report_to=[]),
        reward_funcs=functions,
        reward_processing_classes=[None] * len(functions),
        reward_func_names=[f"f{i}" for i in range(len(functions))],
        state=SimpleNamespace(global_step=0, max_steps=1, epoch=0),
        environments=None,
        _log_completion_extra=lambda name, items: logged[name].extend(items),
        _log_metric=None,
    )
    rows = [{"prompt": sample.data_row.prompt, **sample.data_row.columns} for sample in samples]
    completions = [
        s.text if isinstance(s.data_row.prompt, str) else [{"role": "assistant", "content": s.text}]
        for s in samples
    ]
    prompts, ids = [row["prompt"] for row in rows], [sample.token_ids for sample in samples]
    return GRPOTrainer._calculate_rewards(trainer, rows, prompts, completions, ids).tolist(), logged


@pytest.mark.parametrize("chat", [True, False], ids=["messages", "text"])
def test_a_function_gets_the_keywords_that_trl_passes(load, chat):
    columns = {"tags": ["a"], "ground_truth": None, "completion": "hidden", "odd name": 1}
    samples = group(1, "a", "bc", chat=chat, **columns) + group(2, "d", chat=chat, **columns | {"tags": []})
    exec(ECHO, module := {})
    _, logged = score_in_trl([module["compute_score"]], samples)
    assert [score.parts["seen"] for score in load(ECHO, batched=True).score(samples)] == logged["seen"]
    assert logged["seen"][0].keys() > {"prompts", "completion_ids", "tags", "odd name", "state"}


def test_trls_own_rewards_score_as_in_trl(load, cleanup):
    from trl import rewards

    made = {
        "get_cosine_scaled_reward": (40,),
        "get_repetition_penalty_reward": (2,),
        "get_soft_overlong_punishment": (30, 20),
    }
    texts = (
        r"\boxed{\frac{1}{2}}",
        r"<think>So.</think> \boxed{0.5}",
        r"<think>a</think>\boxed{3}",
        "abababab",
    )
    samples = group(1, *texts, solution=r"$\frac{1}{2}$") + group(2, *texts, solution="no maths")
    names = [name for name in rewards.__all__ if not name.endswith("_rewards")]
    assert len(names) == 6
    functions = [
        getattr(rewards, name)(*made[name]) if name in made else getattr(rewards, name) for name in names
    ]
    expected, logged = score_in_trl(functions, samples)
    cleanup.callback(rewards.accuracy_rewards._grader._process.kill)
    assert any(map(math.isnan, expected[4])) and 1 in expected[0]

    # One process for them all, since each would import sympy. The column chooses the function.
    reward = load(f"""
        from trl import rewards
        def compute_score(completions, name, **lists):
            function, arguments = getattr(rewards, name[0]), {made}.get(name[0])
            return (function(*arguments) if arguments else function)(completions=completions, **lists)
    """)
    for index, name in enumerate(names):
        named = [
            replace(s, data_row=replace(s.data_row, columns=s.data_row.columns | {"name": name}))
            for s in samples
        ]
        results = reward.score(named, fail_fast=True)
        assert values(results) == [
            None if math.isnan(row[index]) else pytest.approx(row[index]) for row in expected
        ]
        if name == "accuracy_reward":
            assert [score.parts["answer_parsed"] for score in results[:4]] == logged["answer_parsed"][:4]


def test_a_function_of_trls_package_loads_by_its_name(cleanup):
    source = FunctionReward(
        "pkg://trl.rewards", "think_format_reward", {}, batched=False, num_workers=1, timeout=60
    )
    assert values(cleanup.enter_context(closing(source)).score(group(1, "<think>a</think>b", "b"))) == [1, 0]


def test_a_call_gets_one_group_unless_the_function_is_batched(load):
    source = "def compute_score(completion_ids): return [len(completion_ids)] * len(completion_ids)"
    repeated = [replace(sample, group=3) for sample in group(2, "d", "e", "f")]
    samples = group(1, "a", "b") + group(2, "c") + repeated
    assert values(load(source).score(samples)) == [2, 2, 1, 3, 3, 3]
    assert values(load(source, batched=True).score(samples)) == [6] * 6


def test_async_calls_overlap_and_keep_their_own_logs(load):
    reward = load("""
        import asyncio
        both = asyncio.Barrier(2)
        async def compute_score(completions, level, log_metric, log_extra):
            if log_metric and log_extra:
                log_metric("level", level[0]), log_metric("level", 0)
            await both.wait()
            for completion in completions:
                log_extra("text", [completion])
            return level
    """)
    scores = reward.score(group(1, "a", "b", chat=False, level=2) + group(2, "c", chat=False, level=4))
    assert [(score.value, score.parts) for score in scores] == [
        (2, {"level": 1, "text": "a"}),
        (2, {"level": 1, "text": "b"}),
        (4, {"level": 2, "text": "c"}),
    ]


@pytest.mark.parametrize("on_failure", ["stop", "skip"])
def test_none_leaves_a_function_out_and_is_neither_zero_nor_a_failure(load, on_failure):
    first = load("def compute_score(completions, a): return a")
    second = load("def compute_score(completions, b): return b")
    rows = [(1, 10), (None, 10), (1, math.nan), (None, None)]
    samples = [group(number, "text", a=a, b=b)[0] for number, (a, b) in enumerate(rows)]
    reward = mix(first, second, weights=(2, -0.5), on_failure=on_failure)
    scored = reward.score(samples)
    assert values(scored.scores) == [-3, -5, 2, None]
    assert scored.scores[1].parts == {"f1/score": 10}
    reward.check_failures(scored.failures, len(samples))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return [1]", "returned 1 results for 2 responses"),
        ("return None", "returned None for 2 responses"),
        ("return [1, float('inf')]", "returned inf for train_data, row 1"),
        ("return [1, 'a']", "returned 'a'"),
        ("return 1 / 0", r"reward.py, line 1\) failed on train_data, row 1: ZeroDivisionError"),
    ],
)
def test_a_wrong_result_stops_the_run(load, body, words):
    with pytest.raises(RewardError, match=words):
        mix(load(f"def compute_score(completions): {body}")).score(group(1, "a", "b"))


def test_a_row_without_a_needed_column_is_refused_at_start(load):
    reward = load("def compute_score(completions, solution, scale, hint=None): ...", scale=2)
    assert (reward.reads_columns, reward.reads_truth) == (True, False)
    reward.check([group(1, "a", solution=None)[0].data_row])
    with pytest.raises(RewardError, match=r"takes solution, but train_data, row 2 has no .*\['answer'\]"):
        reward.check([group(2, "a", answer=1)[0].data_row])


def test_token_ids_that_do_not_exist_are_not_passed_as_empty(load):
    with pytest.raises(RewardError, match="takes completion_ids, but there are none"):
        load("def compute_score(completion_ids): ...").require_keywords({"response_ids": "there are none"})
    (score,) = load(ECHO).score([replace(group(1, "a")[0], token_ids=())])
    assert "completion_ids" not in score.parts["seen"]


def test_verls_form_stays_verls_and_can_take_the_columns(load):
    samples = group(1, "a", level=3)
    reward = load(
        "def compute_score(solution_str, columns, completions=4, **_): return columns['level'] * completions"
    )
    assert reward.reads_columns and values(reward.score(samples)) == [12]
    reward = load("def compute_score(columns=5, **keywords): return columns + len(keywords['solution_str'])")
    assert not reward.reads_columns and values(reward.score(samples)) == [6]
