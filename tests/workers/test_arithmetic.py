"""The counted arithmetic against what torch counts on plain transformers, and the hardware's peak."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from tests.tiny import FAMILIES, tiny_config
from workers.model import flops, lora
from workers.model.flops import costs_of
from workers.packing import GroupShape
from workers.runtime import usage

PROMPT, RESPONSE = 9, 5
INPUTS = PROMPT + RESPONSE - 1
ONE = [GroupShape(PROMPT, [RESPONSE])]
MODELS = {
    name: FAMILIES[name] for name in ("llama", "llama-tied-biased", "qwen3", "gemma2", "gpt2", "mixtral")
}
MODELS["shared-expert"] = {
    "model_type": "qwen2_moe",
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 24,
}


def model_of(settings):
    config = tiny_config(**settings)
    return AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    ).eval()


def counted(work):
    """Without the multiplications that make the rotary angles, which have no weights."""
    # torch counts this multiplication only where it is not in place.
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        result = work()
    angles = [
        sum(counts.values()) for name, counts in counter.get_flop_counts().items() if "rotary_emb" in name
    ]
    return result, counter.get_total_flops() - sum(angles)


def passes(model):
    """What torch counts for one sequence, less the pairs that eager attention computes and then masks."""
    ids = torch.arange(5, 5 + INPUTS)[None]
    output, forward = counted(lambda: model(ids, logits_to_keep=RESPONSE, output_attentions=True))
    _, backward = counted(output.logits.sum().backward)
    head_size = getattr(model.config, "head_dim", 8)
    masked = 4 * head_size * sum(int((layer == 0).sum()) for layer in output.attentions)
    return forward - masked, backward - 2 * masked


@pytest.mark.parametrize("name", MODELS)
def test_both_passes_equal_torchs_count(name):
    model = model_of(MODELS[name])
    with torch.device("meta"):
        costs = costs_of(model_of(MODELS[name]))
    assert (flops.forward(costs, ONE), flops.backward(costs, ONE)) == passes(model)


@pytest.mark.usefixtures("torch_kernels")  # torch counts only its own operations.
def test_with_lora_frozen_weights_need_no_gradient_and_the_adapter_counts_apart():
    model = model_of(FAMILIES["llama"])
    plain = costs_of(model)
    lora.add_layers(model, lora.new_config(4, 8, "all-linear", None))
    model.enable_input_require_grads()
    costs = costs_of(model)
    assert (flops.forward(costs, ONE), flops.backward(costs, ONE)) == passes(model)
    assert (
        flops.forward(replace(costs, adapter=0), ONE) == flops.forward(plain, ONE) < flops.forward(costs, ONE)
    )


@torch.no_grad()
def test_sampling_a_group_equals_torchs_count_for_one_prefill_and_a_cache():
    model, lengths = model_of(FAMILIES["llama"]), [1, 4, 6]
    caches = [model(torch.full((1, PROMPT), 7)).past_key_values for _ in lengths]

    def sample():
        hidden = None
        for token in range(PROMPT):
            hidden = model.model(torch.tensor([[token]]), past_key_values=hidden and hidden.past_key_values)
        for cache, length in zip(caches, lengths, strict=True):
            model.lm_head(hidden.last_hidden_state)
            for _ in range(length - 1):
                model(torch.tensor([[7]]), past_key_values=cache)

    assert flops.forward(costs_of(model), [GroupShape(PROMPT, lengths)]) == counted(sample)[1]


def test_a_vision_tower_counts_for_nothing():
    text = tiny_config(**FAMILIES["gemma3"])
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    both = AutoConfig.for_model("gemma3", text_config=text.to_dict(), vision_config=vision)
    with torch.device("meta"):
        with_tower, alone = map(AutoModelForCausalLM.from_config, (both, text))
    assert with_tower.num_parameters() > alone.num_parameters()
    assert costs_of(with_tower) == costs_of(alone)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_further_response_never_pays_for_the_prompt(family):
    with torch.device("meta"):
        costs = costs_of(AutoModelForCausalLM.from_config(tiny_config(**FAMILIES[family])))
    prompt, one, three = (flops.forward(costs, [GroupShape(50, [4] * n)]) for n in (0, 1, 3))
    assert three - prompt == 3 * (one - prompt) > 0
    assert bool(costs.windows) == (family != "mamba")


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", (989, 67)),
        ("NVIDIA H100 PCIe", (756, 51)),
        ("NVIDIA H200", (989, 67)),
        ("NVIDIA H20", (148, 44)),
        ("NVIDIA A100-SXM4-80GB", (312, 19.5)),
        ("NVIDIA L40S", (362, 91.6)),
        ("NVIDIA RTX A4000", ()),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", ()),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", ()),
    ],
)
def test_a_gpu_is_known_by_whole_words(name, tflops):
    rates = usage.gpu_rates(name)
    assert tuple(rates[dtype] / 1e12 for dtype in (torch.bfloat16, torch.float32) if rates) == tflops


def test_the_cpus_rate_is_its_best_multiplications_and_is_measured_once(monkeypatch):
    sizes, seconds = [], 0.0201

    def at_100_gflops(matrix):
        sizes.append(len(matrix))
        return 2 * len(matrix) ** 3 / 1e11 * (1, 3)[len(sizes) % 2]

    monkeypatch.setattr(usage, "_matmul_seconds", at_100_gflops)
    assert usage.cpu_rate(torch.float32, seconds) == pytest.approx(1e11)
    assert max(sizes) == 512 and len(sizes) < 12
    sizes.clear()
    assert usage.cpu_rate(torch.float32, seconds) == pytest.approx(1e11) and not sizes


def test_measuring_touches_no_random_generator():
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = states()
    assert 1e8 < usage.cpu_rate.__wrapped__(torch.float32) < 1e14
    assert states() == before


@pytest.mark.cuda
def test_a_gpus_peak_memory_outlasts_its_tensor():
    torch.empty(2**28, dtype=torch.uint8, device="cuda")
    peaks = usage.usage_of(torch.device("cuda"))
    assert peaks.reserved >= peaks.allocated >= 2**28
