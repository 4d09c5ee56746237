"""Take each step of a run's plan, whether or not the earlier ones failed, and print what they found."""

from contextlib import ExitStack

import numpy as np
import transformers

from trainer.base.seeds import Stream, seeded_globally
from trainer.check import folder
from trainer.check.findings import Findings
from trainer.check.memory.advice import advise
from trainer.check.memory.estimate import describe_parts, estimate, gib
from trainer.check.memory.host import check_host
from trainer.check.memory.workload import Workloads, resident_at_start
from trainer.check.planner import CheckPlanner
from trainer.check.rewards import RewardCheck
from trainer.check.rows import RowSample
from trainer.check.self_test.comparisons import self_test
from trainer.config.schema import Config
from trainer.setup.machine import device_memory
from trainer.setup.plan import Plan
from trainer.setup.plan_text import describe
from workers.packing import GroupShape, plan_micro_batches

_PERCENTILES = (50, 90, 99)


def survey(config: Config, findings: Findings, *, in_sweep: bool, with_model: bool) -> None:
    transformers.logging.disable_progress_bar()
    resident_at_start()
    with ExitStack() as stack:
        planner = CheckPlanner(config, stack, findings, runs_here=with_model)
        with seeded_globally(config.trainer.seed, Stream.START):
            for name in planner.step_names():
                with findings.noting():
                    getattr(planner, name)
        findings.warnings += planner.notes
        with findings.noting("The batch plan"):
            findings.section("Plan", describe(planner.plan) | _sharing(planner.plan))
        _show_rows(planner, findings)
        with findings.noting("Memory"):
            _check_memory(planner, findings)
        rewards = RewardCheck(planner, findings)
        with findings.noting("The reward"):
            rewards.check(loads_models=with_model)
        with findings.noting():
            folder.check_places(planner.config, findings)
        with findings.noting():
            folder.check_resuming(planner, findings, in_sweep=in_sweep)
        if "wandb" in config.trainer.logger:
            findings.unchecked.append("Whether wandb takes the run.")
        if with_model:
            with findings.noting("The self-test"):
                _ = planner.machine_check
                self_test(planner.plan, findings, rewards.probe_loaded_models)
        else:
            findings.unchecked.append(
                "The model's weights, and how the workers compute with them. --model tests that."
            )


def _sharing(plan: Plan) -> dict[str, str]:
    if plan.config.trainer.val_only or plan.unpacked_reason or not plan.training.prompts:
        return {}
    n, data = plan.config.actor_rollout_ref.rollout.n, plan.config.data
    assert isinstance(plan.training, RowSample)
    limit, lengths = data.max_prompt_length, plan.training.lengths
    kept = [min(own, limit) for own in lengths if own <= limit or not data.filter_overlong_prompts]
    prompt = round(np.mean(kept or [limit]))
    budget, lines = plan.workers.actor.update_budget.over(plan.workers.actor.sharding.sequence_parallel), []
    for response in dict.fromkeys((data.max_response_length, max(1, data.max_response_length // 4))):
        batches = plan_micro_batches({0: GroupShape(prompt, [response] * n)}, budget)
        apart, fed = n * (prompt + response - 1), sum(batch.tokens for batch in batches)
        lines.append(
            f"saves {(apart - fed) * data.train_batch_size:,} of a step's {apart * data.train_batch_size:,} "
            f"tokens ({1 - fed / apart:.0%}), with prompts of {prompt:,} and responses of {response:,}"
        )
    return {"Prompt sharing": "\n".join(lines)}


def _show_rows(planner: CheckPlanner, findings: Findings) -> None:
    sets = {
        name: rows for name in ("training", "validation") if (rows := planner.sample(name)) and rows.lengths
    }
    if sets:
        findings.section("Rows", {name.capitalize(): _lengths(rows) for name, rows in sets.items()})
    for name, rows in sets.items():
        if not rows.is_whole:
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


def _lengths(rows: RowSample) -> str:
    figures = np.percentile(rows.lengths, _PERCENTILES, method="inverted_cdf")
    shown = ", ".join(
        f"{share}% up to {int(tokens):,}" for share, tokens in zip(_PERCENTILES, figures, strict=True)
    )
    partly = " (of a huge prompt, only the start was counted)" if rows.is_understated else ""
    return f"{rows.describe()}\ntokens before the limit: {shown}, the longest {rows.most_tokens:,}{partly}"


def _check_memory(planner: CheckPlanner, findings: Findings) -> None:
    workloads = Workloads()
    work = workloads.of(planner)
    found = estimate(work)
    lines = {}
    for phase, parts in found.phases.items():
        lines[phase] = describe_parts(parts, found.capacity)
    origin = "trainer.gpu_memory_gib"
    if not planner.requested.trainer.gpu_memory_gib:
        origin = "this machine's" if device_memory(planner.config) else f"assumed; set {origin}"
    findings.section(
        f"Memory of one device at full length, in GiB, of {gib(found.capacity)} ({origin})", lines
    )
    if work.device.type == "cuda":
        check_host(planner, work, findings)
    if work.actor.model.untraced:
        findings.unchecked.append(
            f"This model's own activations, as it cannot be traced ({work.actor.model.untraced}). Those of a "
            "Llama of its widths are counted."
        )
    if not found.excess:
        return

    over = [
        f"{phase.lower()} takes {gib(p.total())}"
        for phase, p in found.phases.items()
        if p.total() > found.capacity
    ]
    causes = [f"A device has {gib(found.capacity)} GiB, but {' and '.join(over)}."] if over else []
    causes += [
        f"{section}.gpu_memory_utilization gives the engine {gib(given)} GiB, and it needs {gib(needed)} for "
        "one sequence."
        for section, (needed, given) in found.cramped.items()
    ]
    singles, together = advise(planner, workloads, found)
    ways = [change.describe() for change in singles] + (
        [f"Together, {together.describe()}"] if together else []
    )
    lead = "These would help:" if ways else "No key helps. Shorten the sequences, or take a smaller model."
    findings.add("\n    ".join([f"The run is not expected to fit. {' '.join(causes)} {lead}", *ways]))
