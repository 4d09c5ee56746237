"""The estimate counts the tensors that really exist, follows each key, and advises what it says helps."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma3Config

from tests.check.outlines import EIGHT_GPUS, PARAMETERS, outline_folder
from tests.obvious import random_groups
from tests.tiny import tiny_config
from trainer.rollout.groups import GroupAssembler, GroupRequest
from trainer.setup.memory import passes
from trainer.setup.memory.estimate import estimate
from trainer.setup.memory.footprint import footprint_of
from trainer.setup.memory.moments import update_moments
from trainer.setup.memory.workload import GIB, Workloads
from workers.packing import Pack
from workers.placement.worker import ModelWorker
from workers.ranks import Ranks
from workers.requests import SamplingParams

slow = partial(pytest.param, marks=pytest.mark.stack)


def resharded(work, **sizes):
    actor = replace(work.settings.actor, sharding=replace(work.sharding, **sizes))
    return replace(work, settings=replace(work.settings, roles={"actor": actor}))


def bytes_of(tensors):
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("llama", ()), ("qwen3", ("A.fsdp_config.dtype=bfloat16",)), ("gemma3", ("M.lora_rank=4",))],
)
def test_weights_and_activations_are_those_of_a_real_worker(planned, model_folder, family, overrides):
    planner = planned(f"M.path={model_folder(family)}", "M.enable_gradient_checkpointing=false", *overrides)
    work = Workloads().of(planner)
    actor = ModelWorker(planner.workers, Ranks()).roles.learners["actor"]
    actor.optimizer.step(0)
    weights = [*actor.policy.parameters(), *actor.optimizer.masters]
    parts = estimate(work).phases["Update"]
    assert (parts["actor"], parts["actor's AdamW"]) == (
        bytes_of(weights),
        bytes_of(actor.optimizer.moments()),
    )

    groups, saved = random_groups([(work.prompt, [work.response] * work.n)] * 4), []
    (batch,) = actor.policy.micro_batches(dict(enumerate(groups)), actor.budget)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        actor.policy(Pack.of(groups, batch), planner.workers.head)
    shape = passes.largest_pass(work, work.actor.footprint, work.actor.spec.update_budget, 4)
    kept = sum(passes.kept_by_blocks(work, work.actor, shape))
    real = bytes_of([*saved, *weights]) - bytes_of(weights)
    assert shape.tokens == batch.tokens
    kept += passes.kept_by_ending(work, work.actor.footprint, shape) + passes.logits(
        work, work.actor.footprint, shape, 1
    )
    assert kept == pytest.approx(real, rel=0.1)


def test_the_cache_is_the_torch_engines(planned):
    planner = planned("data.max_response_length=1000", "R.max_num_seqs=6")
    work, worker = Workloads().of(planner), ModelWorker(planner.workers, Ranks())
    requests = [GroupRequest([1] * work.prompt, (i,)) for i in range(4)]
    worker.engine.sync_weights(0)
    worker.engine.submit(GroupAssembler(requests, SamplingParams(3, 1000)).requests)
    worker.engine.step(1)
    decoder = worker.engine._engine._batch._decoder
    real = bytes_of(decoder._prompts.layers + decoder._responses.layers)
    # The rest is room for a step's logits and attention scores.
    assert real < estimate(work).phases["Sampling"]["cache"] < 1.5 * real


def test_a_hybrids_cache_has_keys_for_its_attention_layers_only(planned, model_folder):
    planner = planned(f"M.path={model_folder('qwen3_5_text')}")
    model, kinds = planner.workloads.of(planner).actor.footprint, planner.model_config.layer_types
    share = kinds.count("full_attention") / len(kinds)
    assert (
        0 < model.token_bytes(torch.float32) == share * model.widths.token_bytes(torch.float32) and share < 1
    )


def test_each_key_moves_its_own_part(planned, large, workloads):
    def phases(*overrides):
        undeferred = "A.fsdp_config.defer_gradient_reduce=false"
        return estimate(workloads.of(planned(large, *EIGHT_GPUS, undeferred, *overrides))).phases

    def most(part, *overrides):
        """At any moment of the update, since a key may move the peak to another."""
        work = workloads.of(planned(large, *EIGHT_GPUS, *overrides))
        return max(moment[part] for moment in update_moments(work, work.actor, 0))

    usual = phases()
    update = usual["Update"]
    assert (update["actor"], update["actor's AdamW"]) == (PARAMETERS * 4 // 8, PARAMETERS * 8 // 8)
    assert usual["Sampling"]["rollout engine"] == 40 * GIB and "rollout engine" not in update
    assert phases("R.free_cache_engine=false")["Update"]["rollout engine"] == 40 * GIB
    assert phases("A.fsdp_config.fsdp_size=2")["Update"]["actor"] == 4 * update["actor"]
    assert phases("A.fsdp_config.reshard_after_forward=false")["Update"]["gathered weights"] == 2 * PARAMETERS
    assert most("logits", "A.loss_chunk_size=1024") == most("logits") // 2 == 2 * 1024 * 128256 * 2
    activations = most("activations")
    assert most("activations", "M.enable_gradient_checkpointing=false") > 7 * activations
    full, half = (most("activations", f"A.ppo_max_token_len_per_gpu={tokens}") for tokens in (10000, 5000))
    assert half == pytest.approx(full / 2, rel=0.01)
    two_sequences = most("activations", "A.ppo_micro_batch_size_per_gpu=2")
    assert two_sequences == pytest.approx(full * 0.8, rel=0.02)
    offloaded = phases("A.fsdp_config.param_offload=true", "A.fsdp_config.optimizer_offload=true")
    assert set(offloaded["Sampling"]) == {"rollout engine", "runtime"} and offloaded["Update"] == update
    assert phases("A.use_kl_loss=true")["Sampling"]["reference"] == PARAMETERS * 2 // 8
    adapted = phases("A.use_kl_loss=true", "M.lora_rank=8")["Reference"]
    assert "reference" not in adapted and adapted["actor's AdamW"] < update["actor's AdamW"] / 100
    assert phases("algorithm.adv_estimator=gae")["Critic"]["critic"] == (PARAMETERS - 128256 * 4096) * 4 // 8
    apart = phases("actor_rollout_ref.hybrid_engine=false", "R.nnodes=1", "R.n_gpus_per_node=2")
    assert set(apart["Sampling, on its own devices"]) == {"rollout engine", "runtime"}

    work = workloads.of(planned(large, *EIGHT_GPUS, "R.n=1", "data.max_response_length=64000"))
    whole, halved = (estimate(resharded(work, sequence_parallel=size)).phases["Update"] for size in (1, 2))
    assert halved["activations"] == pytest.approx(whole["activations"] / 2, rel=0.01)
    on_host = phases("A.fsdp_config.offload_policy=true")["Update"]
    assert not on_host["actor"] and not on_host["actor's AdamW"] and on_host["gathered weights"]


def test_a_forward_pass_holds_the_roots_buffer_until_the_first_block_is_copied_out(planned, large, workloads):
    short = ("data.max_response_length=8", "A.use_kl_loss=true")
    reference = estimate(workloads.of(planned(large, *EIGHT_GPUS, *short))).phases["Reference"]
    root = 2 * 128256 * 4096 + 4096
    assert reference["gathered weights"] == 2 * 2 * (root + (PARAMETERS - root) // 32)


def test_experts_count_as_weights_and_are_gathered_in_shares(planned, tmp_path):
    work = Workloads().of(
        planned(outline_folder(tmp_path / "moe", "mixtral", num_local_experts=8), *EIGHT_GPUS)
    )
    experts = 8 * 3 * 4096 * 14336
    assert work.actor.footprint.weights.experts == 32 * experts and not work.actor.footprint.untraced
    whole, shared = (estimate(resharded(work, expert_parallel=size)).phases["Update"] for size in (1, 4))
    assert whole["gathered weights"] - shared["gathered weights"] == 2 * 2 * experts * 3 // 4


@pytest.mark.parametrize(
    ("overrides", "helpful", "useless"),
    [
        (
            ("M.enable_gradient_checkpointing=false", "A.ppo_max_token_len_per_gpu=24000", "R.n=16"),
            "enable_gradient_checkpointing=true",
            "optimizer_offload",
        ),
        slow(("R.gpu_memory_utilization=0.95",), "optimizer_offload=true", "checkpointing"),
        slow(("R.gpu_memory_utilization=0.1",), "tensor_model_parallel_size=4", "offload"),
        slow(("trainer.gpu_memory_gib=16", "R.tensor_model_parallel_size=2"), "Together", "checkpointing"),
    ],
)
def test_the_advice_gives_the_figure_that_following_it_does(check, large, overrides, helpful, useless):
    [problem] = check(large, *EIGHT_GPUS, *overrides).problems
    assert helpful in problem and useless not in problem
    keys, peak = re.findall(r"\n +(?:Together, )?(.*): a peak of ([\d.]+) GiB.*which fits", problem)[-1]
    followed = check(large, *EIGHT_GPUS, *overrides, *keys.split())
    assert followed.status == 0
    assert max(map(float, re.findall(r"  ([\d.]+) \(", followed.section("Memory")))) == float(peak)


def test_a_model_that_cannot_be_traced_is_estimated_and_says_so(check, model_folder):
    checked = check(f"M.path={model_folder('qwen2_moe')}")
    assert "Update" in checked.section("Memory") and "cannot be traced" in checked.section("Not checked")


def test_a_vision_tower_counts_as_weights_and_keeps_no_activations_for_text():
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    text = tiny_config("gemma3_text")
    with torch.device("meta"):
        alone = AutoModelForCausalLM.from_config(tiny_config("gemma3_text"))
        both = AutoModelForCausalLM.from_config(Gemma3Config(text_config=text, vision_config=vision))
    parameters = both.num_parameters()
    alone, both = (footprint_of(model, torch.float32) for model in (alone, both))
    assert both.weights.total == parameters > alone.weights.total
    assert both.widths == alone.widths and len(both.saved) == 2 and not both.untraced
