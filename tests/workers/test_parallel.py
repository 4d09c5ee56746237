"""Sequence and expert parallelism and offloading on real ranks, against plain transformers."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForTokenClassification

from tests.obvious import flat, flat_gradient, plain_model, plain_scores, random_groups, relative_error
from tests.rank_processes import (
    ADAMW,
    HEAD,
    bfloat16_gradient_norm,
    bfloat16_masters,
    failed_saves,
    one_update,
    rank_processes,
    update_between_checkpoints,
    weights_of,
)
from tests.tiny import FAMILIES, save_tiny_model
from tests.tiny_vision import our_prompt, picture, plain_inputs, plain_vision_model, plain_vision_scores
from tests.tiny_wrapped import save_tiny_wrapped_model
from workers.packing import TokenBudget
from workers.records import Group, Response
from workers.settings import ImageSettings, Sharding
from workers.training.export import export_checkpoint
from workers.training.optimizer import Optimizer

# The first has a prompt so long that one rank of two scores no token. The last is a pack of one token.
SHAPES = [(40, [3, 1]), (11, [7, 1, 12, 2]), (4, [8]), (2, [9, 3]), (1, [1])]
SEQUENCE, EXPERTS = Sharding(sequence_parallel=2), Sharding(expert_parallel=2)
BOTH = Sharding(sequence_parallel=2, expert_parallel=2)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with rank_processes(2, tmp_path_factory.mktemp("two")) as everywhere:
        yield everywhere


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with rank_processes(4, tmp_path_factory.mktemp("four")) as everywhere:
        yield everywhere


def plain_backward(model, groups, scores=None):
    scores = scores or (lambda group, ids: plain_scores(model, group.prompt_ids, ids, HEAD.temperature))
    by_group = []
    for group in groups:
        rows = [scores(group, response.token_ids) for response in group.responses]
        for (logprobs, entropy), response in zip(rows, group.responses, strict=True):
            ((logprobs + 0.3 * entropy) @ weights_of(response)).backward()
        by_group.append([logprobs.detach().numpy() for logprobs, _ in rows])
    return by_group


def plain_step(model, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(
        model.parameters(), 0.01, ADAMW.betas, ADAMW.eps, ADAMW.weight_decay
    )
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), ADAMW.clip_grad)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer, norm.item()


def in_order_of(model, arrays):
    return flat(torch.from_numpy(arrays[name]) for name, _ in model.named_parameters())


def assert_as_plain(results, sharding, model, groups, scores=None):
    start, expected = flat(model.parameters()), plain_backward(model, groups, scores)
    by_row = [logprobs for group in expected for logprobs in group]
    held = [row for result in results[:: sharding.sequence_parallel] for row in result["logprobs"]]
    assert sorted(held) == list(range(len(by_row)))
    for result in results:
        for row, logprobs in result["logprobs"].items():
            np.testing.assert_allclose(logprobs, by_row[row], atol=5e-5)
    assert (
        relative_error(in_order_of(model, results[0]["gradient"]), flat_gradient(model.parameters())) < 2e-5
    )
    norm = plain_step(model)[1]
    for result in results:
        assert result["norm"] == pytest.approx(norm, rel=1e-4)
        assert (
            relative_error(in_order_of(model, result["weights"]) - start, flat(model.parameters()) - start)
            < 1e-3
        )


@pytest.mark.parametrize("budget", [TokenBudget(), TokenBudget(tokens=12), TokenBudget(sequences=1)], ids=str)
@pytest.mark.parametrize("family", ["llama-tied-biased", "gemma2"])
def test_sequence_parallel_2(two, model_folder, family, budget):
    folder, groups = model_folder(family), random_groups(SHAPES)
    assert_as_plain(two(one_update, folder, groups, SEQUENCE, budget), SEQUENCE, plain_model(folder), groups)


@pytest.mark.parametrize(
    ("model_type", "sharding"),
    [
        ("gpt_oss", BOTH),
        ("deepseek_v3", BOTH),
        ("llama4_text", SEQUENCE),
        ("gemma4_text", Sharding()),
        ("qwen3_5_moe_text", EXPERTS),
        ("nemotron_h", Sharding()),
        ("lfm2", Sharding()),
    ],
)
def test_newer_layers_in_shards_with_checkpointing(two, model_folder, model_type, sharding):
    folder, groups = model_folder(model_type), random_groups(SHAPES)
    results = two(one_update, folder, groups, sharding, TokenBudget(tokens=30), checkpointing=True)
    assert_as_plain(results, sharding, plain_model(folder), groups)


def test_a_rank_runs_its_share_of_the_tokens_and_has_that_budget(two, model_folder):
    results = two(
        one_update, model_folder(), random_groups([(21, [11] * 4)]), SEQUENCE, TokenBudget(tokens=31)
    )
    assert [result["input_tokens"] for result in results] == [math.ceil((21 + 4 * 10) / 2)] * 2


@pytest.mark.parametrize(
    ("family", "sharding"),
    [
        ("qwen3", SEQUENCE),
        ("qwen2", replace(SEQUENCE, group_size=2, reshard_after_forward=False)),
        # More ranks than KV heads.
        ("llama", Sharding(sequence_parallel=4)),
        ("qwen3_moe", BOTH),
        ("mixtral", replace(EXPERTS, group_size=2)),
        ("mixtral", Sharding(expert_parallel=4, on_host=True)),
        # Three experts for two ranks to hold.
        ("olmoe", EXPERTS),
    ],
)
def test_with_data_parallelism(four, model_folder, family, sharding):
    folder, groups = model_folder(family), random_groups(SHAPES)
    results = four(one_update, folder, groups, sharding, TokenBudget(tokens=20))
    assert_as_plain(results, sharding, plain_model(folder), groups)


@pytest.mark.parametrize(
    ("family", "sharding"),
    [
        *((family, EXPERTS) for family in ("qwen3_moe", "mixtral", "qwen2_moe")),
        ("mixtral", Sharding()),
        ("qwen3_moe", replace(BOTH, on_host=True)),
    ],
)
def test_expert_parallel_2(two, model_folder, family, sharding):
    folder, groups = model_folder(family), random_groups(SHAPES)
    results, model = two(one_update, folder, groups, sharding, TokenBudget(tokens=20)), plain_model(folder)
    assert [result["experts"] for result in results] == [4 // sharding.expert_parallel] * 2
    in_all = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    assert [result["held_experts"] for result in results] == [in_all // 2] * 2
    assert_as_plain(results, sharding, model, groups)


@pytest.mark.parametrize("family", ["llama-tied-biased", "bloom", "qwen3_5_text", "nemotron_h"])
def test_one_group_is_cut_over_all_ranks_and_has_the_same_gradient(four, model_folder, family):
    folder, groups = model_folder(family), random_groups([(5, [9, 4, 8, 5, 7, 6, 7, 6])])
    results = four(one_update, folder, groups, Sharding())
    assert [len(result["logprobs"]) for result in results] == [2] * 4
    assert_as_plain(results, Sharding(), plain_model(folder), groups)


@pytest.mark.parametrize(
    ("family", "sharding"),
    [
        ("llama-tied-biased", Sharding()),
        ("llama", Sharding(group_size=2)),
        ("qwen3_moe", replace(BOTH, group_size=2)),
    ],
)
def test_a_deferred_reduce_runs_once_an_update_and_has_the_same_gradient(
    four, model_folder, family, sharding
):
    folder, groups, budget = model_folder(family), random_groups(SHAPES), TokenBudget(sequences=1)
    usual = four(one_update, folder, groups, sharding, budget)[0]
    results = four(one_update, folder, groups, replace(sharding, defers_reduce=True), budget)
    assert usual["passes"] > 1 and usual["reductions"] == usual["passes"] * results[0]["reductions"]
    assert_as_plain(results, sharding, plain_model(folder), groups)


def test_in_bfloat16_deferred_gradients_are_summed_in_float32(two, model_folder):
    folder, groups, budget = (
        model_folder("llama-tied-biased"),
        random_groups(SHAPES),
        TokenBudget(sequences=1),
    )
    usual, deferred = (
        two(one_update, folder, groups, Sharding(defers_reduce=defers), budget, dtype=torch.bfloat16)[0]
        for defers in (False, True)
    )
    gradients = (flat(map(torch.from_numpy, result["gradient"].values())) for result in (deferred, usual))
    assert relative_error(*gradients) < 1e-6


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("used", [(0, 1), (0, 3)], ids=["a rank gets nothing", "an expert gets nothing"])
def test_experts_without_tokens(two, tmp_path, used, checkpointing):
    """A large constant in every embedding reaches the routers, which then always choose the same experts."""
    model = plain_model(save_tiny_model(tmp_path, **FAMILIES["mixtral"]))
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 40
        for layer in model.model.layers:
            layer.mlp.gate.weight[:, 0] = torch.tensor(
                [1.0 if expert in used else -1.0 for expert in range(4)]
            )
    model.save_pretrained(tmp_path)
    # One response, so that a rank is idle too.
    groups = random_groups([(11, [12])])
    results = two(one_update, str(tmp_path), groups, EXPERTS, checkpointing=checkpointing)
    gradient = results[0]["gradient"]["model.layers.0.mlp.experts.down_proj"]
    assert [bool(rows.any()) for rows in gradient] == [expert in used for expert in range(4)]
    assert_as_plain(results, EXPERTS, model, groups)


@pytest.mark.parametrize("defers", [False, True])
def test_a_rank_whose_tokens_reach_no_expert_with_weights(two, model_folder, defers):
    """LongCat's router chooses among 4 experts and 256 that return their input. One rank is idle."""
    folder, groups = model_folder("longcat_flash"), random_groups([(40, [30])])
    sharding, model = Sharding(defers_reduce=defers), plain_model(folder)
    results = two(one_update, folder, groups, sharding, checkpointing=True)
    assert results[0]["gradient"]["model.layers.0.mlp.experts.down_proj"].any()
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    assert_as_plain(results, sharding, model, groups)


def test_a_deferred_reduce_with_blocks_that_text_does_not_use(two, tmp_path):
    """In bfloat16, where FSDP converts every block's gradients after each pass."""
    folder, groups = save_tiny_wrapped_model(tmp_path, "mllama"), random_groups(SHAPES)
    usual, deferred = (
        two(bfloat16_gradient_norm, folder, groups, Sharding(defers_reduce=defers), TokenBudget(tokens=20))[0]
        for defers in (False, True)
    )
    assert usual > 0 and deferred == pytest.approx(usual, rel=1e-5)


def test_offloading_in_passes(two, model_folder):
    folder, groups, sharding = (
        model_folder("llama-tied-biased"),
        random_groups(SHAPES),
        Sharding(on_host=True),
    )
    assert_as_plain(
        two(one_update, folder, groups, sharding, TokenBudget(tokens=20)),
        sharding,
        plain_model(folder),
        groups,
    )


@pytest.mark.stack
def test_compiled_layers_split_by_sequence_and_experts(two, model_folder):
    folder, groups, sharding = (
        model_folder("mixtral"),
        random_groups(SHAPES[:4]),
        replace(BOTH, compiles=True),
    )
    results = two(one_update, folder, groups, sharding, TokenBudget(tokens=12))
    assert results[0]["graphs"] > 0
    assert_as_plain(results, sharding, plain_model(folder), groups)


def test_a_critic_split_by_sequence_and_experts(two, tmp_path):
    auto_class = AutoModelForTokenClassification
    folder = save_tiny_model(tmp_path, auto_class=auto_class, num_labels=1, **FAMILIES["qwen3_moe"])
    groups, model = random_groups(SHAPES), auto_class.from_pretrained(folder).eval()

    def values(group, ids):
        outputs = model(torch.tensor([group.prompt_ids + ids])).logits[0, len(group.prompt_ids) - 1 : -1, 0]
        return outputs, 0

    results = two(one_update, folder, groups, BOTH, TokenBudget(tokens=12), is_critic=True)
    for result in results:
        for kind in ("gradient", "weights"):
            arrays = result[kind].items()
            result[kind] = {f"model.{k}".replace("model.value_head", "score"): array for k, array in arrays}
    assert_as_plain(results, BOTH, model, groups, values)


@pytest.mark.parametrize(
    ("family", "sharding"),
    [("idefics3", Sharding()), ("idefics3", Sharding(defers_reduce=True)), ("qwen3_vl_moe", BOTH)],
)
def test_images_on_some_ranks(two, vision_folder, family, sharding):
    folder = vision_folder(family)
    rows = [("A<image>and<image>?", [picture(), picture(16, 40, 1)]), ("Only text", [])]
    responses = [Response.of(ids) for ids in ([9, 8, 7, 6], [20, 21])]
    groups = [Group(ids, responses, images) for ids, images in (our_prompt(folder, *row) for row in rows)]
    inputs = {id(group): plain_inputs(folder, *row) for group, row in zip(groups, rows, strict=True)}
    model = plain_vision_model(folder)
    budget = TokenBudget(sequences=1 if sharding.defers_reduce else None)
    results = two(one_update, folder, groups, sharding, budget, images=ImageSettings(folder, {}, False))
    assert_as_plain(
        results,
        sharding,
        model,
        groups,
        lambda group, ids: plain_vision_scores(model, inputs[id(group)], ids, HEAD.temperature),
    )


def test_a_group_with_images_is_cut_between_ranks(two, vision_folder):
    folder, row = vision_folder("qwen2_vl"), ("A<image>and<image>?", [picture(), picture(16, 40, 1)])
    ids, images = our_prompt(folder, *row)
    groups = [Group(ids, [Response.of(range(9, 9 + length)) for length in (9, 4, 7, 6)], images)]
    model, inputs = plain_vision_model(folder), plain_inputs(folder, *row)
    results = two(one_update, folder, groups, Sharding(), images=ImageSettings(folder, {}, False))
    assert [len(result["logprobs"]) for result in results] == [2, 2]

    def scores(_, ids):
        return plain_vision_scores(model, inputs, ids, HEAD.temperature)

    assert_as_plain(results, Sharding(), model, groups, scores)


def test_checkpoints_move_between_layouts_and_export(two, four, model_folder, tmp_path):
    folder, groups = model_folder("olmoe"), random_groups(SHAPES)
    model, optimizer, source = plain_model(folder), None, None
    start = flat(model.parameters())
    layouts = [
        (two, EXPERTS),
        (four, BOTH),
        (two, Sharding(on_host=True)),
        (four, replace(EXPERTS, group_size=2)),
    ]
    for step, (ranks, sharding) in enumerate([*layouts, (four, EXPERTS), (two, SEQUENCE)]):
        target = tmp_path / str(step)
        ranks(update_between_checkpoints, folder, groups, sharding, source, target)
        plain_backward(model, groups)
        optimizer, source = plain_step(model, optimizer)[0], target
        export_checkpoint(target, target / "export", torch.float32, torch.float32, False)
        saved, exported = (flat(plain_model(target / name).parameters()) for name in ("whole", "export"))
        assert torch.equal(saved, exported)
        assert relative_error(saved - start, flat(model.parameters()) - start) < 1e-3


def test_rounding_offsets_do_not_depend_on_the_layout(two, four, model_folder, tmp_path):
    folder, source = model_folder("olmoe"), None
    expected = flat(Optimizer(plain_model(folder), ADAMW, torch.bfloat16).masters)
    start = flat(plain_model(folder, dtype=torch.bfloat16).parameters())
    assert torch.equal(expected.bfloat16().float(), start) and (expected != start).float().mean() > 0.99
    layouts = [(four, Sharding()), (two, EXPERTS), (four, EXPERTS), (four, replace(EXPERTS, group_size=2))]
    for step, (ranks, sharding) in enumerate(layouts):
        target = tmp_path / str(step)
        for results in ranks(bfloat16_masters, folder, sharding, source, target):
            assert all(np.array_equal(masters, expected.numpy()) for masters in results)
        source = target


def test_every_rank_names_the_reason_wherever_a_write_fails(two, model_folder, tmp_path):
    sizes = range(500, 30_000, 1000)
    for messages in two(failed_saves, model_folder("llama"), tmp_path, sizes):
        assert len(messages) == len(sizes)
        assert [message for message in messages if "File too large" not in message] == []
