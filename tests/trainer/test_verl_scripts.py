"""verl's 42 example scripts for FSDP and vLLM, as the overrides that they pass."""

import json
import math

import pytest
import torch

from reward.rules.registry import default_rule
from tests.cases import SAMPLE_DATA
from tests.obvious import flat, plain_model
from tests.reward.rule_cases import score
from tests.runs import chat_row, write_rows
from trainer.api.calls import load_config
from trainer.base.console import Console
from trainer.base.errors import UserError

FILE = SAMPLE_DATA / "verl_scripts.json"
SCRIPTS = json.loads(FILE.read_text()) if FILE.exists() else {}
pytestmark = pytest.mark.skipif(not SCRIPTS, reason="no sample data")

REFUSED = "grpo_trainer/run_minicpm_o_2_6_fsdp.sh"
# By a part of a file's path: the data source that its rows have, and a right answer to a truth of 18.
DATA = {
    "/gsm8k/": ("openai/gsm8k", "#### 18"),
    "/math/": ("DigitalLearningGmbH/MATH-lighteval", r"\boxed{18}"),
    "/geo3k/": ("hiyouga/geometry3k", r"<think>So.</think> \boxed{18}"),
    "/dapo-math-17k/": ("math_dapo", "Answer: 18"),
    "/aime": ("math_dapo", "Answer: 18"),
}
# These name no data set, only train.parquet.
ON_ANY_DATA = "rollout_correction/"


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name != REFUSED])
def test_a_script_is_accepted_and_has_a_reward_for_its_data(name):
    config = load_config(Console(), SCRIPTS[name], {})
    has_own_reward = config["reward.custom_reward_function.path"] or config["reward.reward_model.enable"]
    if not (has_own_reward or name.startswith(ON_ANY_DATA)):
        for file in config["data.train_files"] + config["data.val_files"]:
            ((source, answer),) = (entry for part, entry in DATA.items() if part in file)
            right, wrong = (score(default_rule(source), answer, truth).value for truth in ("18", "19"))
            assert wrong < right == 1


def test_the_script_with_a_data_set_class_is_refused_by_that_key():
    with pytest.raises(UserError, match=r"data\.custom_cls\.path"):
        load_config(Console(), SCRIPTS[REFUSED], {})


# A random model gets nothing right, so the rules would give it no gradient.
REWARD = """
import zlib

def compute_score(solution_str, **_):
    parts = {"accuracy_reward": zlib.crc32(solution_str.encode()) / 2**32, "format_reward": len(solution_str)}
    return {"score": parts["accuracy_reward"], **parts}
"""


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        *(
            (f"{algorithm}_trainer/run_qwen3_8b_fsdp.sh", "actor/pg_loss")
            for algorithm in "cispo gdpo gmpo gpg grpo gspo otb reinforce_plus_plus remax rloo sapo".split()  # noqa: SIM905
        ),
        ("ppo_trainer/run_qwen3_8b_fsdp.sh", "critic/vf_loss"),
        ("rollout_correction/run_qwen2_5_7b_fsdp.sh", "rollout_corr/weight/mean"),
        ("rollout_correction/run_qwen2_5_7b_fsdp_multi_rs.sh", "actor/rejected_fraction"),
        ("on_policy_distillation_trainer/run_qwen3_8b_fsdp.sh", "actor/distillation/loss"),
        ("tuning/lora/run_qwen3_8b_fsdp.sh", "actor/kl_loss"),
        ("profile/run_qwen2_5_7b_torch_profile.sh", "actor/pg_loss"),
    ],
)
def test_a_script_trains_two_steps_with_a_tiny_model(train, model_folder, tmp_path, name, metric):
    (tmp_path / "parts.py").write_text(REWARD)
    model, rows = model_folder("qwen3"), write_rows(tmp_path / "rows.jsonl", map(chat_row, range(8)))
    smaller = f"""
        M.path={model} critic.model.path={model} data.train_files={rows} data.val_files={rows}
        data.train_batch_size=4 A.ppo_mini_batch_size=2 data.max_response_length=8
        A.optim.lr=1e-3 FN.path=parts.py A.use_torch_compile=false
        R.name=torch R.tensor_model_parallel_size=1 trainer.nnodes=1 trainer.n_gpus_per_node=1
        trainer.logger=console global_profiler.save_path=traces distillation.nnodes=0
        distillation.teacher_models.teacher_model.model_path={model_folder("llama")}
    """
    train.use_defaults("R.n", "algorithm.adv_estimator")
    run = train(*SCRIPTS[name], *smaller.split())
    assert run.series("training/global_step") == [1, 2]
    assert all(0 < norm < math.inf for norm in run.series("actor/grad_norm"))
    assert len(run.series(metric)) == 2 and all(map(math.isfinite, run.series(metric)))
    assert not torch.equal(run.weights, flat(plain_model(model).parameters()))
    assert (tmp_path / "traces").exists() == name.startswith("profile/")
