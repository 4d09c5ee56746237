"""Whole runs of hybrid models, against the same runs on the unpacked fallback."""

import pytest

from tests.runs import STEADY, TWO, assert_close_runs
from workers.model import sharing

WITH_EVERY_ROLE = (
    "algorithm.adv_estimator=gae",
    "A.use_kl_loss=true",
    "critic.optim.eps=1e-3",
    "M.enable_gradient_checkpointing=true",
    STEADY,
)


def unpacked(train, monkeypatch, *overrides):
    monkeypatch.setattr(sharing, "_known", {})
    monkeypatch.setattr(sharing, "_decide", lambda _: sharing.Anatomy("a test asks for it"))
    run = train(*overrides)
    assert "one sequence at a time, as a test asks for it" in run.out
    return run


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("qwen3_5_text", ()),
        pytest.param("granitemoehybrid", ("M.lora_rank=2", TWO), marks=pytest.mark.stack),
    ],
)
def test_actor_reference_critic_and_engine_share_the_prompt(
    request, train, model_folder, monkeypatch, model_type, overrides
):
    if TWO in overrides:
        request.getfixturevalue("cluster")
    folder = model_folder(model_type)
    settings = (f"M.path={folder}", *WITH_EVERY_ROLE, *(key for key in overrides if key != TWO))
    shared = train(*settings, *overrides)
    assert "prompt computed once a group, with its recurrent states" in shared.out
    assert_close_runs(shared, unpacked(train, monkeypatch, *settings), folder)
