"""Take each step of a run's plan, whether or not the earlier ones failed, and print what they found."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import transformers

from trainer.base.seeds import Stream, seeded_globally
from trainer.check import folder
from trainer.check.cluster_model.assumptions import Lengths
from trainer.check.cluster_model.report import check_gpu_use
from trainer.check.findings import Findings, Options
from trainer.check.host_memory import check_host
from trainer.check.memory_advice import advise
from trainer.check.rewards import RewardCheck
from trainer.check.self_test.comparisons import self_test
from trainer.config.keys import ROLLOUT
from trainer.config.schema import Config
from trainer.data.prompts import PromptSet
from trainer.rollout.episodes.event_loop import AgentLoop
from trainer.setup.machine import device_memory, visible_gpus
from trainer.setup.memory.estimate import describe_parts, estimate, gib
from trainer.setup.memory.workload import resident_at_start
from trainer.setup.plan import Plan, Planner
from trainer.setup.plan_text import describe, update_passes
from workers.packing import GroupShape

# Up to this many rows, all are tokenised.
ROW_LIMIT = 4_000
_PERCENTILES = (50, 90, 99)


def survey(config: Config, findings: Findings, options: Options, *, in_sweep: bool) -> None:
    with_model = options.with_model
    transformers.logging.disable_progress_bar()
    resident_at_start()
    with ExitStack() as stack:
        planner = Planner(config, stack, findings, row_limit=ROW_LIMIT, runs_here=with_model)
        with seeded_globally(config.trainer.seed, Stream.START):
            planner.take_all_steps()
        findings.warnings += planner.warnings
        with findings.catching():
            findings.unchecked += _unseen_machine(planner, runs_here=with_model)
        with findings.catching("The batch plan"):
            findings.section("Plan", describe(planner.plan) | _sharing(planner.plan))
        _show_rows(planner, findings)
        with findings.catching("Memory"):
            _check_memory(planner, findings)
        with findings.catching():
            _check_gpu_use(planner, findings, options)
        with findings.catching():
            _check_agents(planner, findings)
        rewards = RewardCheck(planner, findings)
        with findings.catching("The reward"):
            rewards.check(loads_models=with_model)
        with findings.catching():
            folder.check_places(planner.config, findings)
        with findings.catching():
            folder.check_resuming(planner, findings, in_sweep=in_sweep)
        for tracker in sorted({"wandb", "mlflow", "swanlab"}.intersection(config.trainer.logger)):
            findings.unchecked.append(f"Whether {tracker} takes the run.")
        if with_model:
            with findings.catching("The self-test"):
                _ = planner.has_devices
                self_test(planner.plan, findings, rewards.probe_loaded_models)
        else:
            findings.unchecked.append(
                "The model's weights, and how the workers compute with them. --model tests that."
            )


def _check_agents(planner: Planner, findings: Findings) -> None:
    if episodes := planner.episodes:
        AgentLoop(episodes.agents).close()
        findings.unchecked.append(
            "What the agents do in an episode: they were only started. `cohort eval` runs some. The memory "
            "is for episodes that append; each rewriting of the history adds up to one sequence to a pass."
        )


def _unseen_machine(planner: Planner, *, runs_here: bool) -> Iterator[str]:
    """List what this machine cannot tell about the one that the run will start on."""
    requested, config = planner.requested, planner.config
    trainer, rollout, on_gpu = (
        config.trainer,
        config.actor_rollout_ref.rollout,
        config.trainer.device == "cuda",
    )
    if requested.trainer.device == "auto" and not on_gpu:
        yield "A run on a GPU: trainer.device=auto means cpu here. Add trainer.device=cuda."
    if runs_here or (planner.has_devices and config.ray_address == "local"):
        return
    yield (
        f"Whether {trainer.nnodes} x {trainer.n_gpus_per_node} {'GPUs' if on_gpu else 'CPU workers'} and any "
        "further pools are there, and see the model and the run folder. This machine has "
        f"{visible_gpus() or 'no'} GPU{'s' * (visible_gpus() > 1)}."
    )
    if on_gpu and not requested.trainer.n_gpus_per_node:
        yield "The number of GPUs a node, which a run takes from its machine. Set trainer.n_gpus_per_node."
    reward_on_vllm = any(model.rollout.name == "vllm" for model in config.reward_models.values())
    if reward_on_vllm or (rollout.name == "vllm" and not rollout.server_url):
        yield "Whether the nodes have vLLM, and whether it takes this model and these settings."
    if requested.actor_rollout_ref.rollout.name == "auto" and rollout.name == "torch" and on_gpu:
        yield f"A run on vLLM, which is not installed here. If the nodes have it, add {ROLLOUT}.name=vllm."


def _sharing(plan: Plan) -> dict[str, str]:
    if plan.config.trainer.val_only or plan.unpacked_reason or not plan.training.prompts:
        return {}
    n, data = plan.config.actor_rollout_ref.rollout.n, plan.config.data
    prompt = round(statistics.fmean(_prompt_lengths(plan.config, plan.training)))
    lines = []
    for response in dict.fromkeys((data.max_response_length, max(1, data.max_response_length // 4))):
        groups = plan.config.actor_rollout_ref.actor.ppo_mini_batch_size
        planned = update_passes(plan, GroupShape(prompt, [response] * n))
        apart = n * (prompt + response - 1)
        shared = round(sum(batch.tokens for passes in planned for batch in passes) / groups)
        saved, total = (tokens * data.train_batch_size for tokens in (apart - shared, apart))
        lines.append(
            f"saves {saved:,} of a step's {total:,} tokens ({saved / total:.0%}), with prompts of {prompt:,} "
            f"and responses of {response:,}"
        )
    return {"Prompt sharing": "\n".join(lines)}


def _prompt_lengths(config: Config, rows: PromptSet) -> list[int]:
    """Of the rows that are kept, after any truncation."""
    limit, lengths = config.data.max_prompt_length, rows.lengths
    kept = lengths[lengths <= limit] if config.data.filter_overlong_prompts else np.minimum(lengths, limit)
    return kept.tolist() or [limit]


def _check_gpu_use(planner: Planner, findings: Findings, options: Options) -> None:
    config = planner.config
    if config.trainer.device == "cuda" and planner.cluster.policy_devices > 1 and not config.trainer.val_only:
        median = options.response_length or max(1, config.data.max_response_length // 4)
        lengths = Lengths(_prompt_lengths(config, planner.training), median, options.zero_variance)
        check_gpu_use(planner, findings, lengths)
    elif options.response_length or options.zero_variance:
        findings.warnings.append(
            "No effect, as only training on several GPUs is modelled: --response-length, --zero-variance"
        )


def _show_rows(planner: Planner, findings: Findings) -> None:
    sets = {name: planner.optional(name) for name in ("training", "validation")}
    sets = {name: rows for name, rows in sets.items() if rows and len(rows.lengths)}
    if sets:
        findings.section("Rows", {name.capitalize(): _lengths(rows) for name, rows in sets.items()})
    for name, rows in sets.items():
        if rows.is_sample:
            findings.unchecked.append(
                f"The tokens of most {name} rows. All were read, and a random {len(rows.lengths):,} and the "
                "longest texts were tokenised."
            )
    if prompt := next((rows.prompts[0] for rows in sets.values() if rows.prompts), None):
        title = (
            f"A prompt as the model sees it, in {len(prompt.token_ids):,} tokens ({prompt.data_row.where})"
        )
        findings.section(title, {})
        text = str(planner.tokenizer.decode(list(prompt.token_ids), clean_up_tokenization_spaces=False))
        findings.console.say("\n".join(f"  | {line}" for line in text.split("\n")))


def _lengths(rows: PromptSet) -> str:
    figures = np.percentile(rows.lengths, _PERCENTILES, method="inverted_cdf")
    shown = ", ".join(
        f"{share}% up to {int(tokens):,}" for share, tokens in zip(_PERCENTILES, figures, strict=True)
    )
    partly = " (of a huge prompt, only the start was counted)" if rows.is_understated else ""
    return f"{rows.describe()}\ntokens before the limit: {shown}, the longest {rows.max_length:,}{partly}"


def _check_memory(planner: Planner, findings: Findings) -> None:
    work = planner.workloads.of(planner)
    memory = estimate(work)
    lines = {phase: describe_parts(parts, memory.capacity) for phase, parts in memory.phases.items()}
    origin = "trainer.gpu_memory_gib"
    if not planner.requested.trainer.gpu_memory_gib:
        origin = "this machine's" if device_memory(planner.config) else f"assumed; set {origin}"
    findings.section(
        f"Memory of one device at full length, in GiB, of {gib(memory.capacity)} ({origin})", lines
    )
    if work.on_gpu:
        check_host(planner, work, findings)
    if work.actor.footprint.untraced:
        findings.unchecked.append(
            f"This model's activations, as it cannot be traced ({work.actor.footprint.untraced}). Those of "
            "a Llama of its widths are counted."
        )
    if not memory.excess:
        return

    over = [
        f"{phase.lower()} takes {gib(p.total())}"
        for phase, p in memory.phases.items()
        if p.total() > memory.capacity
    ]
    causes = [f"A device has {gib(memory.capacity)} GiB, but {' and '.join(over)}."] if over else []
    causes += [
        f"{section}.gpu_memory_utilization gives the engine {gib(given)} GiB, and it needs {gib(needed)} for "
        "one sequence."
        for section, (needed, given) in memory.undersized.items()
    ]
    singles, together = advise(planner, memory)
    remedies = [change.describe() for change in singles] + (
        [f"Together, {together.describe()}"] if together else []
    )
    lead = (
        "These would help:" if remedies else "No key helps. Shorten the sequences, or take a smaller model."
    )
    findings.add("\n    ".join([f"The run is not expected to fit. {' '.join(causes)} {lead}", *remedies]))
