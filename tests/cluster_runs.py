"""Runs in separate processes, and how they are compared with a run in this one."""

import sys

import pytest

from tests.obvious import flat, plain_model, relative_error
from tests.runs import REWARDS, Run

TRAINER = [sys.executable, "-m", "trainer.main_ppo"]
# Adam's usual epsilon would turn the rounding noise in a gradient that should be zero into a full step.
STEADY = "A.optim.eps=1e-3"

_GATED = """

def gated(solution_str, **_):
    # While the file `gate` exists, a run says that it has got here, and waits.
    import time

    while os.path.exists("gate"):
        open("at_gate", "w").close()
        time.sleep(0.05)
    return compute_score(solution_str)
"""


def gated_reward(train):
    """The override for a reward that lets a test act at a known point of a step."""
    (train.folder / "rewards.py").write_text(REWARDS + _GATED)
    return "FN.name=gated"


def run_in(folder):
    return Run(0, "", "", folder)


def assert_matches(folder, expected):
    """The steps and samples of `expected`, each once, and its metrics and weights up to rounding."""
    actual = run_in(folder)
    assert actual.series("step") == expected.series("step")
    for step in expected.series("training/global_step"):
        samples = [[line["response_ids"] for line in run.dump(step)] for run in (actual, expected)]
        assert samples[0] == samples[1]
    for ours, theirs in zip(actual.results, expected.results, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=2e-5)
    start = flat(plain_model(expected.config["actor_rollout_ref"]["model"]["path"]).parameters())
    assert relative_error(actual.weights - start, expected.weights - start) < 1e-3
