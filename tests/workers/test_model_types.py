"""Every type in the manual's table takes the fast path, and computes what plain transformers does."""

from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM

from tests import model_table
from tests.engine_probe import generate
from tests.obvious import flat, flat_gradient, random_groups, relative_error
from tests.tiny_types import QUICK_TYPES, SHARING_TYPES, save_model_of_type
from tests.tiny_wrapped import WRAPPED_FAMILIES, save_tiny_wrapped_model
from tests.workers.test_learner import SETTINGS
from tests.workers.test_policy import HEAD, ours, theirs
from tests.workers.test_rollout import END_IDS, make_requests
from workers.model import lora
from workers.model.policy import Policy
from workers.packing import TokenBudget
from workers.records import Batch
from workers.requests import SamplingParams
from workers.rollout.torch_engine.engine import EngineLimits, TorchEngine
from workers.training.learner import Learner
from workers.training.optimizer import Optimizer
from workers.training.saving import LearnerWeights

SHAPES = [(11, [7, 1, 12, 10]), (1, [3])]
each_type = pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(name, marks=() if name in QUICK_TYPES else pytest.mark.stack)
        for name in (*SHARING_TYPES, *WRAPPED_FAMILIES)
    ],
)


def saved(folder, model_type):
    return (save_tiny_wrapped_model if model_type in WRAPPED_FAMILIES else save_model_of_type)(
        folder, model_type
    )


def plain_model(folder, device="cpu"):
    auto_class = (
        AutoModelForMultimodalLM
        if "text_config" in Path(folder, "config.json").read_text()
        else AutoModelForCausalLM
    )
    return auto_class.from_pretrained(folder, attn_implementation="eager").to(device).eval()


def weights_of(policy):
    return LearnerWeights(
        Learner(policy, Optimizer(policy.model, SETTINGS, torch.float32), TokenBudget(), HEAD)
    )


def assert_same(actual, expected):
    torch.testing.assert_close(actual[:2], expected[:2], atol=1e-4, rtol=0)
    assert relative_error(actual[2], expected[2]) < 1e-4


@each_type
def test_a_type_trains_samples_and_exports_as_plain_transformers(tmp_path, model_type, device):
    folder, groups = saved(tmp_path / "model", model_type), random_groups(SHAPES)
    policy, rows = Policy.load(folder, torch.float32, device, False), []
    assert policy.anatomy.unpacked_reason is None

    hook = policy.blocks()[-1].register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    policy.enable_gradient_checkpointing()
    assert_same(ours(policy, groups), theirs(plain_model(folder, device), groups))
    assert set(rows) == {sum(prompt + sum(n - 1 for n in lengths) for prompt, lengths in SHAPES)}
    hook.remove()

    # With fewer rows than responses, so that rows move and slots are used again.
    engine = TorchEngine(policy, END_IDS, EngineLimits(4, 8192, 2**30))
    batch = Batch.of(
        generate(engine, make_requests((9, 1, 4)), SamplingParams(2, 8, temperature=HEAD.temperature))
    )
    scores = policy.score(batch, TokenBudget(), HEAD)
    torch.testing.assert_close(batch.rollout_logprobs, scores.logprobs, atol=1e-4, rtol=0)

    weights_of(policy).save_pretrained(tmp_path / "export", torch.float32)
    exported, original = (
        load_file(Path(path, "model.safetensors")) for path in (tmp_path / "export", folder)
    )
    torch.testing.assert_close(exported, original, atol=0, rtol=0)
    assert torch.equal(flat(plain_model(tmp_path / "export").parameters()), flat(policy.parameters()))


@each_type
def test_lora_on_the_default_targets_trains_as_in_peft(tmp_path, model_type):
    folder, groups = saved(tmp_path / "model", model_type), random_groups([(7, [3, 6])])
    policy = Policy.load(folder, torch.float32, torch.device("cpu"), False)
    config = lora.new_config(2, 4, lora.default_targets(policy.model, True), None)
    config.exclude_modules = r".*(vis|audio|projector).*" if model_type in WRAPPED_FAMILIES else None
    lora.add_adapter(policy.model, lora.Lora(config, None, 0), torch.float32, for_reference=False)
    adapter, generator = [w for w in policy.parameters() if w.requires_grad], torch.Generator().manual_seed(0)
    for weight in adapter:
        weight.data.normal_(0, 0.1, generator=generator)
    weights_of(policy).save_pretrained(tmp_path / "export", torch.float32)

    peft = PeftModel.from_pretrained(
        plain_model(folder), tmp_path / "export" / lora.ADAPTER, is_trainable=True
    ).eval()
    scores, expected = ours(policy, groups)[:2], theirs(peft, groups)[:2]
    gradient = flat_gradient(weight for weight in peft.parameters() if weight.requires_grad)
    assert_same((*scores, flat_gradient(adapter)), (*expected, gradient))

    (tmp_path / "export" / lora.ADAPTER).rename(tmp_path / "adapter")
    torch.testing.assert_close(
        theirs(plain_model(tmp_path / "export"), groups)[:2], scores, atol=1e-4, rtol=0
    )


@pytest.mark.stack
def test_the_manuals_table_is_current():
    assert model_table.PAGE.read_text() == model_table.page_with_table(), "Run `make docs`"
