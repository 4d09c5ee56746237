"""The shared prompt and the chunked head return what plain transformers does for one sequence at a time."""

from importlib import import_module
from unittest.mock import Mock

import pytest
import torch
from peft import inject_adapter_in_model
from transformers import AutoModelForSequenceClassification

from tests.obvious import (
    flat,
    flat_gradient,
    plain_model,
    plain_scores,
    random_groups,
    relative_error,
    scores_of,
)
from tests.tiny import FAMILIES, PAD, SHARING_FAMILIES, VOCABULARY, save_tiny_model
from tests.tiny_types import SHARING_TYPES
from workers.errors import WorkerError
from workers.model import lora
from workers.model.families import MODEL_FAMILIES
from workers.model.files.loading import load_config, load_tokenizer
from workers.model.policy import Policy
from workers.native import library, matmul, rotary
from workers.packing import Pack, TokenBudget
from workers.records import Batch
from workers.settings import HeadSettings

SHAPES = [(11, [7, 1, 12, 2]), (1, [3, 9]), (4, [8])]
HEAD = HeadSettings(temperature=0.7, chunk_size=5)
CPU = torch.device("cpu")
UNFUSED_ROTATION = ("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "olmo2", "opt", "phi3", "qwen2_moe")


def backward_through(logprobs, entropy):
    weights = torch.randn(2, len(logprobs), generator=torch.Generator().manual_seed(0)).to(logprobs.device)
    (logprobs @ weights[0] + entropy @ weights[1]).backward()


def ours(policy, groups):
    batch = Batch.of(groups)
    logprobs, entropy = torch.zeros(2, len(batch.loss_mask), device=policy.device)
    for micro_batch in policy.micro_batches(dict(enumerate(groups)), TokenBudget()):
        outputs = policy(Pack.of(groups, micro_batch), HEAD)
        runs = batch.tokens_of(micro_batch.rows_in(batch))
        tokens = torch.cat([torch.arange(run.start, run.stop) for run in runs]).to(policy.device)
        logprobs = logprobs.index_copy(0, tokens, outputs.logprobs)
        entropy = entropy.index_copy(0, tokens, outputs.entropy)
    backward_through(logprobs, entropy)
    return flat([logprobs]), flat([entropy]), flat_gradient(policy.parameters())


def theirs(model, groups):
    rows = [
        plain_scores(model, g.prompt_ids, r.token_ids, HEAD.temperature) for g in groups for r in g.responses
    ]
    logprobs, entropy = map(torch.cat, zip(*rows, strict=True))
    backward_through(logprobs, entropy)
    return flat([logprobs]), flat([entropy]), flat_gradient(model.parameters())


def assert_same(actual, expected):
    torch.testing.assert_close(actual[:2], expected[:2], atol=5e-5, rtol=0)
    assert relative_error(actual[2], expected[2]) < 2e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_gradient_equal_plain_transformers_also_with_checkpointing(model_folder, family, device):
    groups = random_groups(SHAPES)
    policy = Policy.load(model_folder(family), torch.float32, device, False)
    assert policy.shares_prompt == (family in SHARING_FAMILIES)
    expected = theirs(plain_model(model_folder(family), device), groups)
    assert_same(ours(policy, groups), expected)
    policy.zero_grad()
    policy.enable_gradient_checkpointing()
    assert_same(ours(policy, groups), expected)


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "granite_swa", "qwen3_5_text"]
)
@pytest.mark.usefixtures("with_and_without_our_kernels")
def test_bfloat16_is_as_close_to_float32_as_plain_transformers_is(model_folder, family, device):
    groups = random_groups([*SHAPES, (150, [140, 33, 70])])
    folder = model_folder(family)
    exact = theirs(plain_model(folder, device), groups)
    plain = theirs(plain_model(folder, device, torch.bfloat16), groups)
    fast = ours(Policy.load(folder, torch.bfloat16, device, False), groups)
    for actual, rounded, expected in zip(fast, plain, exact, strict=True):
        assert relative_error(actual, expected) < 1.5 * relative_error(rounded, expected)


@pytest.mark.parametrize("family", SHARING_FAMILIES)
def test_a_listed_family_rotates_in_our_kernel_and_plain_models_do_not(model_folder, monkeypatch, family):
    monkeypatch.setattr(rotary, "rotated", kernel := Mock(wraps=rotary.rotated))
    policy, groups = Policy.load(model_folder(family), torch.float32, CPU, False), random_groups(SHAPES)
    policy.score(Batch.of(groups), TokenBudget(), HEAD)
    is_listed = policy.model.config.model_type not in UNFUSED_ROTATION
    assert kernel.called == (is_listed and library.serves_dtype(torch.float32))
    kernel.reset_mock()
    theirs(plain_model(model_folder(family)), groups)
    assert not kernel.called


@pytest.mark.parametrize(
    "model_type", [name for name, family in MODEL_FAMILIES.items() if family.fused_layers]
)
def test_a_familys_fused_layers_are_classes_of_its_model(model_type):
    """A misspelt name would only cost speed, which no comparison shows."""
    name = model_type.removesuffix("_text")
    module = import_module(f"transformers.models.{name}.modeling_{name}")
    assert set(MODEL_FAMILIES[model_type].fused_layers) <= vars(module).keys()


def test_every_family_with_faster_layers_is_compared():
    faster = {
        name for name, family in MODEL_FAMILIES.items() if family.fused_layers and not family.reads_images
    }
    assert faster <= {*SHARING_TYPES}


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("amd", [False, True])
def test_each_cpus_choice_of_kernels_is_exact(request, model_folder, monkeypatch, amd, native, adapted):
    monkeypatch.setattr(matmul, "mkl_is_slow", lambda: amd)
    if not native:
        request.getfixturevalue("torch_kernels")
    folder, groups = model_folder("llama-tied-biased"), random_groups([*SHAPES, (150, [30])])
    policy, model = Policy.load(folder, torch.float32, CPU, False), plain_model(folder)
    output = policy.model.lm_head(torch.ones(200, model.config.hidden_size))
    assert (type(output.grad_fn).__name__ == "_LinearBackward") == (
        amd and library.serves_dtype(torch.float32)
    )
    if adapted:
        config = lora.new_config(2, 4, "all-linear", None)
        config.init_lora_weights = False
        lora.add_layers(policy.model, config)
        inject_adapter_in_model(config, model).load_state_dict(policy.model.state_dict())
    assert_same(ours(policy, groups), theirs(model, groups))


@pytest.mark.parametrize("family", ["llama", "llama-tied-biased", "gemma2"])
def test_a_second_pass_adds_to_the_gradient_in_place(model_folder, family):
    policy, model = (
        Policy.load(model_folder(family), torch.float32, CPU, False),
        plain_model(model_folder(family)),
    )
    first, second = random_groups(SHAPES[:1]), random_groups(SHAPES[1:])
    # The padding token's row gets no gradient as an embedding, and a repeated token gets the sum.
    second[1].prompt_ids[:] = [PAD, 7, 7, PAD]
    ours(policy, first), theirs(model, first)
    handed_on = []
    linear = [module for module in policy.modules() if isinstance(module, torch.nn.Linear)]
    for layer in (policy.model.get_input_embeddings(), *linear):
        layer.weight.register_hook(handed_on.append)
    assert_same(ours(policy, second), theirs(model, second))
    assert {grad.layout for grad in handed_on if grad is not None} == {torch.sparse_coo}


def saved_tensors(policy, groups):
    saved = []
    (batch,) = policy.micro_batches(dict(enumerate(groups)), TokenBudget())
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        policy(Pack.of(groups, batch), HEAD)
    weights = {weight.data_ptr() for weight in policy.parameters()}
    return [tensor for tensor in saved if tensor.data_ptr() not in weights]


def test_the_prompt_is_computed_once_and_only_one_chunk_of_logits_is_kept(model_folder):
    policy = Policy.load(model_folder(), torch.float32, CPU, False)
    input_tokens = []
    policy.model.model.layers[0].mlp.register_forward_hook(
        lambda _, inputs, __: input_tokens.append(inputs[0].shape[1])
    )
    saved = saved_tensors(policy, random_groups([(50, [10] * 8)]))
    assert input_tokens == [50 + 8 * 9]
    assert [tensor.shape for tensor in saved if VOCABULARY in tensor.shape] == [(HEAD.chunk_size, VOCABULARY)]


def test_gradient_checkpointing_keeps_far_less(model_folder):
    policy = Policy.load(model_folder(), torch.float32, CPU, False)
    groups = random_groups([(50, [10] * 8)])
    before = sum(tensor.numel() for tensor in saved_tensors(policy, groups))
    policy.enable_gradient_checkpointing()
    assert sum(tensor.numel() for tensor in saved_tensors(policy, groups)) < before / 3


@pytest.mark.parametrize("family", ["llama", "bloom", "qwen3_5_text"])
def test_an_empty_response_has_no_scores(model_folder, family):
    policy = Policy.load(model_folder(family), torch.float32, CPU, False)
    scores = scores_of(policy, random_groups([(3, [0, 2]), (2, [0])]), TokenBudget(sequences=1), HEAD)
    assert [[len(score.logprobs) for score in group] for group in scores] == [[0, 2], [0]]


def test_a_checkpoint_without_an_output_head_is_refused(tmp_path):
    folder = save_tiny_model(tmp_path, auto_class=AutoModelForSequenceClassification)
    with pytest.raises(WorkerError, match=r"lm_head\.weight"):
        Policy.load(folder, torch.float32, CPU, False)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, family):
    save_tiny_model(tmp_path, **FAMILIES[family])
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(WorkerError, match="tokenizer"):
        load_tokenizer(str(tmp_path), False)


def test_missing_and_damaged_models_are_named(tmp_path):
    with pytest.raises(WorkerError, match="no model folder"):
        load_config(str(tmp_path / "absent"), False)
    folder = save_tiny_model(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut off")
    with pytest.raises(WorkerError, match="Cannot read the weights"):
        Policy.load(folder, torch.float32, CPU, False)
