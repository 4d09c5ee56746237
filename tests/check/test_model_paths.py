"""Training, checking and evaluating read a model's folder alike. tests/workers has the rules themselves."""

import shutil

import pytest

from tests.evaluations import Evaluator
from tests.obvious import plain_model
from tests.runs import TWO
from tests.tiny import save_tiny_model
from tests.workers.test_model_folders import CLASSIFIER, REFUSED, assert_same_weights, configure
from tests.workers.test_rotary_scaling import longrope
from trainer.store.exporting import export


@pytest.mark.parametrize("case", ["an adapter beside weights", "more layers", "verl's step"])
def test_all_three_commands_give_the_same_refusal(train, check, capsys, request, case):
    folder = shutil.copytree(train.model, train.folder / "model")
    REFUSED[case][0](folder)
    request.getfixturevalue("no_weights")
    # A check goes on, and may find that there is no tokenizer either.
    problem = check(f"M.path={folder}").problems[0]
    assert problem == train.refused(f"M.path={folder}").strip()
    assert problem == Evaluator(train, capsys).refused(f"M.path={folder}").strip()


def test_a_critics_and_a_reward_models_folders_are_read_too(train, check, no_weights):
    configure(judge := save_tiny_model(train.folder / "judge", **CLASSIFIER), num_hidden_layers=1)
    critic = ["algorithm.adv_estimator=gae", f"critic.model.path={judge}"]
    for keys in (critic, ["FN.path=null", "RM.enable=true", f"RM.model_path={judge}"]):
        (problem,) = check(*keys).problems
        assert "has no place" in problem and problem == train.refused(*keys).strip()


@pytest.mark.parametrize("keys", [[], pytest.param([TWO], marks=pytest.mark.stack)], ids=["whole", "sharded"])
def test_a_run_on_longrope_with_a_head_of_its_own(train, request, keys):
    if keys:
        request.getfixturevalue("cluster")
    # The prompts have 30 to 39 tokens, so some responses cross this.
    rope = longrope(original_max_position_embeddings=36) | {"original_max_position_embeddings": 36}
    model = save_tiny_model(train.folder / "model", "phi3", **rope)
    configure(model, tie_word_embeddings=True)
    run = train(f"M.path={model}", "trainer.save_freq=2", *keys)
    assert "even the short ones" in run.err and "head of its own" in run.err
    assert max(run.series("training/rollout_logprobs_diff_mean")) < 1e-4
    export(run.folder / "global_step_2", train.folder / "exported")
    final = plain_model(run.folder / "final_model")
    assert_same_weights(plain_model(train.folder / "exported"), final)
    assert (final.lm_head.weight - plain_model(model).lm_head.weight).abs().max() < 0.01
