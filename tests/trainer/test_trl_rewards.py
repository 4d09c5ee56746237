"""A run with reward functions that were written for TRL."""

from pathlib import Path

import cohort_rl
from tests.runs import read_lines, write_rows

FUNCTIONS = """
def even(completions, number, trainer_state, log_extra):
    log_extra("state", [vars(trainer_state)] * len(completions))
    return [None if n % 2 else len(text) for text, n in zip(completions, number)]

async def fourth(prompts, number, completions, **kwargs):
    return [None if n % 4 else 1 for n in number]

def never(completions):
    return [None] * len(completions)
"""


def source(name):
    return f"+reward.sources.{name}.custom_reward_function={{path:trl_style.py,name:{name}}}"


def prepare(train):
    Path("trl_style.py").write_text(FUNCTIONS)
    rows = [{"prompt": f"Q{n}", "number": n, "answer": 1, "solution": 2} for n in range(6)]
    write_rows(train.train_file, rows)
    write_rows(train.val_file, rows[:2])
    train.use_defaults("FN.path")
    return "data.train_batch_size=1", "A.ppo_mini_batch_size=1", "data.shuffle=false"


def test_weighted_functions_train_and_rows_that_none_applies_to_are_passed_over(train):
    sources = source("even"), source("fourth"), "+reward.sources.even.weight=0.5"
    run = train.validated(*prepare(train), *sources, "trainer.test_freq=2")
    first, second, validation = run.dump(1), run.dump(2), run.dump(2, "validation")
    assert [line["score"] for line in first] == [0.5 * len(line["output"]) + 1 for line in first]
    assert [(line["input"], line["score"]) for line in second] == [
        ("Q2", 0.5 * len(line["output"])) for line in second
    ]
    assert run.series("reward/fourth/score/mean") == [1]
    assert (run.series("rollout/unscored_responses"), run.series("rollout/started_responses")) == (
        [0, 3],
        [3, 6],
    )
    assert run.series("val-aux/unscored_responses") == [1, 1]
    assert run.err.count("returned None") == 1
    assert [lines[0]["even/state"] for lines in (first, second, validation)] == [
        {"global_step": step, "max_steps": 2, "epoch": step / 6} for step in (0, 1, 2)
    ]


def test_a_function_that_applies_to_no_row_stops_the_run(train):
    assert "returned None" in train.refused(*prepare(train), source("never"))


def test_check_and_rescore_take_such_a_function(train, capsys):
    keys = *prepare(train), source("even")
    run = train(*keys)
    assert cohort_rl.main(["check", *train.arguments(*keys)]) == 0
    assert "function even of trl_style.py" in capsys.readouterr().out.partition("Rewards, unweighted")[2]
    assert cohort_rl.main(["rescore", str(run.folder / "rollouts"), source("even")]) == 0
    (rescored,) = Path().glob("**/rescored/*/rollouts/2.jsonl")
    assert [(line["score"], line["even/state"]["global_step"]) for line in read_lines(rescored)] == [
        (line["score"], 1) for line in run.dump(2)
    ]
