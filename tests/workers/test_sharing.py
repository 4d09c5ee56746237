"""The trial that decides whether a model shares the prompt, on models that must pass and that must not."""

import inspect

import pytest
import torch
from transformers import AutoConfig
from transformers.models.granitemoehybrid import modeling_granitemoehybrid
from transformers.models.llama import modeling_llama
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.obvious import plain_model, plain_scores, random_groups
from tests.tiny import tiny_config
from tests.tiny_types import config_of_type
from tests.workers.test_policy import CPU, ours
from workers.model import sharing
from workers.model.families import LogitTransform
from workers.model.mixing import scans
from workers.model.policy import Policy
from workers.model.sharing import AttentionShape, anatomy_of, unpacked_reason_for


@pytest.fixture(autouse=True)
def no_earlier_trials(monkeypatch):
    monkeypatch.setattr(sharing, "_known", {})


def reads_the_token_before(hidden):
    return hidden + 0.01 * hidden.roll(1, dims=1) * (torch.ones_like(hidden).cumsum(1) > 1)


def scales_late_rows(hidden):
    return hidden * (1 + (torch.arange(hidden.shape[1]) > 8192))[:, None]


def normalises_over_tokens(hidden):
    return hidden / hidden.square().mean().sqrt()


@pytest.mark.parametrize("change", [reads_the_token_before, scales_late_rows, normalises_over_tokens])
def test_a_known_type_whose_code_mixes_tokens_in_a_new_way_is_found_out(monkeypatch, change):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda mlp, hidden: change(forward(mlp, hidden)))
    assert "the shared prompt changed its logits" in unpacked_reason_for(tiny_config())


def test_a_window_that_only_the_mask_has_is_found_out_however_long_it_is(monkeypatch):
    config = config_of_type("qwen2_moe", sliding_window=32768)
    monkeypatch.setattr("workers.model.mixing.hooks._reach", lambda *_: {})
    assert "the shared prompt changed its logits" in unpacked_reason_for(config)


def test_a_scan_that_cohort_does_not_know_is_found_out(monkeypatch):
    routed = modeling_qwen3_5.torch_chunk_gated_delta_rule
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", inspect.unwrap(routed))
    monkeypatch.delitem(scans._SCANS, "torch_chunk_gated_delta_rule")
    assert "the shared prompt changed its logits" in unpacked_reason_for(config_of_type("qwen3_5_text"))


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("bloom", "it does not attend through transformers' attention interface"),
        ("deepseek_v4", "it has layers of the kind "),
        ("doge", "its attention takes the tensor `mask`"),
        ("jamba", "in a trial, the shared prompt changed its logits"),
    ],
)
def test_the_reason_says_what_stands_in_the_way(model_type, reason):
    assert unpacked_reason_for(config_of_type(model_type)).startswith(reason)


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        ("granite", {"logits_scaling": 4.0}, LogitTransform(0.25)),
        ("hyperclovax", {"logits_scaling": 4.0}, LogitTransform(4.0)),
        ("gemma2", {"final_logit_softcapping": 30.0}, LogitTransform(softcap=30.0)),
        # Its code does not read these.
        ("llama", {"final_logit_softcapping": 30.0, "logit_scale": 0.5}, LogitTransform()),
    ],
)
def test_the_trial_finds_what_a_model_does_to_its_logits(model_type, settings, expected):
    assert anatomy_of(config_of_type(model_type, **settings)).logit_transform == expected


def test_of_many_alike_blocks_one_runs_and_all_are_counted(monkeypatch):
    ran, forward = set(), modeling_qwen3_5.Qwen3_5MLP.forward
    monkeypatch.setattr(
        modeling_qwen3_5.Qwen3_5MLP, "forward", lambda mlp, x: ran.add(mlp) or forward(mlp, x)
    )
    kinds = ["linear_attention", "linear_attention", "full_attention"] * 4
    anatomy = anatomy_of(config_of_type("qwen3_5_text", num_hidden_layers=12, layer_types=kinds))
    assert len(ran) == 2
    assert anatomy.attention == (AttentionShape(4, 2, 8),) * 4
    assert anatomy.states == ((3, 64), (4, 8, 8)) * 8


def test_the_trial_leaves_the_config_and_the_random_stream_alone():
    config, state = AutoConfig.for_model("mistral", hidden_size=64), torch.random.get_rng_state()
    before = config.to_dict()
    assert unpacked_reason_for(config) is None
    assert config.to_dict() == before and torch.equal(torch.random.get_rng_state(), state)


def test_a_plain_model_still_runs_its_own_scans_afterwards(model_folder):
    folder = model_folder("granitemoehybrid")
    policy = Policy.load(folder, torch.float32, CPU, False)
    assert hasattr(modeling_granitemoehybrid.mamba2_chunk_scan, "is_routed")
    (group,) = random_groups([(5, [20])])
    ids = group.prompt_ids, group.responses[0].token_ids
    torch.testing.assert_close(
        ours(policy, [group])[0], plain_scores(plain_model(folder), *ids, 0.7)[0].detach()
    )


def test_a_cpu_never_calls_an_installed_gpu_kernel():
    def in_torch(hidden, weight):
        return "torch"

    def with_kernel(hidden, weight):
        return "kernel"

    with_kernel.__wrapped__ = in_torch
    assert scans._routed(None, with_kernel, None)(torch.ones(1), None) == "torch"
