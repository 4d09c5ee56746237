"""Start the run's own workers on its own model, and compare what must be equal."""

import gc
import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from trainer.base.errors import UserError
from trainer.check.findings import Findings
from trainer.check.self_test.baseline import plain_logprobs
from trainer.check.self_test.trial import GROUPS_PER_WORKER, RESPONSES, Trial, advantages_of, unshared
from trainer.config.keys import ACTOR, ROLLOUT
from trainer.run.disk import nearest_existing
from trainer.run.training import explaining_memory, start
from trainer.setup.plan import Plan
from trainer.store.run_folder import output_folder
from workers.packing import TokenBudget
from workers.records import Batch, Group

# The mean gap between two log-probs of a token, and the relative gap between two norms of a gradient.
_LOGPROBS = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
_GRADIENT = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.05}
# Colder samples would all have a log-prob near 0, whatever the model.
_LOWEST_TEMPERATURE = 0.7
_RESPONSES_PER_PASS = GROUPS_PER_WORKER * RESPONSES
_RATES = [1e-5 * 3**times for times in range(10)]
# How many tolerances an update must move the log-probs, for old weights to be told from new.
_MOVEMENT = 3
# Beyond this share of an update's movement against the advantages, it has made the responses' odds worse.
_AGAINST = 0.5

ENGINE, SHARING, SPLITTING, DIRECTION, EXPORT = (
    "Rollout engine equals actor",
    "Shared prompt equals plain",
    "Gradient ignores splitting",
    "Update follows advantages",
    "Export equals policy",
)
_MEANING = {
    ENGINE: f"The run would learn from another policy's samples. Try the other engine in {ROLLOUT}.name.",
    SHARING: "The run would train on wrong log-probs or gradients.",
    SPLITTING: "The run would depend on its micro-batches. A loss of your own must not mix responses.",
    DIRECTION: "The run would learn to lower its reward. Check the sign of the loss.",
    EXPORT: "The saved model would not be the one that was trained.",
}


@dataclass(frozen=True)
class Gap:
    check: str
    what: str
    size: float
    tolerance: float

    @property
    def passes(self) -> bool:
        return self.size <= self.tolerance

    def describe(self) -> str:
        return f"{self.what}: {self.size:.2g} (tolerance {self.tolerance:g})"


@dataclass(frozen=True)
class _Observed:
    gaps: list[Gap]
    groups: list[Group]
    # The actor's log-probs: with the prompt shared, as it began, and with the responses apart, as exported.
    first: Tensor
    last: Tensor


def self_test(plan: Plan, findings: Findings, when_loaded: Callable[[], None]) -> None:
    if not (plan.training.prompts or plan.validation.prompts):
        raise UserError("The self-test needs a prompt, and no row is left.")
    plan = _for_the_test(plan)
    settings = plan.workers
    # Beside the run folder, which all nodes see and where there is room for a model.
    folder = output_folder(plan.config.trainer).resolve()
    place = nearest_existing(folder.parent if os.access(folder.parent, os.W_OK) else folder)
    with TemporaryDirectory(dir=place, prefix=".check") as name, explaining_memory(plan):
        scratch = Path(name)
        seen = _observe(plan, scratch, when_loaded)
        # Workers in this process must give their memory back first.
        plan.reward_models.scorers.clear()
        plan.reward_models.generators.clear()
        gc.collect()
        adapter = settings.actor.lora.start if settings.actor.lora else None
        plain = plain_logprobs(settings.actor.path, adapter, seen.groups, settings, settings.actor.overrides)
        exported = plain_logprobs(str(scratch / "model"), None, seen.groups, settings)
    tolerance = _LOGPROBS[settings.compute_dtype]
    gaps = [
        Gap(SHARING, "log-probs", _gap(seen.first, plain), tolerance),
        *seen.gaps,
        Gap(EXPORT, "log-probs after an update", _gap(seen.last, exported), tolerance),
    ]
    lines = {}
    for check, meaning in _MEANING.items():
        checked = [gap for gap in gaps if gap.check == check]
        failed = "; ".join(gap.describe() for gap in checked if not gap.passes)
        lines[check] = f"{'FAILED' if failed else 'ok'}; {'; '.join(gap.describe() for gap in checked)}"
        if failed:
            rounding = f" To rule out rounding, set {ACTOR}.fsdp_config.dtype=float32."
            hint = rounding if settings.compute_dtype != torch.float32 else ""
            findings.add(f'The self-test "{check}" failed, with a gap in {failed}. {meaning}{hint}')
    responses = len(seen.groups) * RESPONSES
    findings.section(f"Self-test, on {responses} responses with {len(seen.first)} tokens", lines)


def _for_the_test(plan: Plan) -> Plan:
    """A limit on a pass's responses lets the test decide how an update is split."""
    settings = plan.workers
    budget = settings.actor.update_budget
    room = budget.tokens or (budget.unshared_sequences or 1) * (
        plan.longest_prompt + plan.config.data.max_response_length
    )
    head = replace(settings.head, temperature=max(settings.head.temperature, _LOWEST_TEMPERATURE))
    actor = replace(settings.actor, update_budget=TokenBudget(room, budget.sequences or _RESPONSES_PER_PASS))
    return replace(plan, workers=replace(settings, roles={**settings.roles, "actor": actor}, head=head))


def _observe(plan: Plan, scratch: Path, when_loaded: Callable[[], None]) -> _Observed:
    settings = plan.workers
    of_actor, of_gradient = _LOGPROBS[settings.compute_dtype], _GRADIENT[settings.compute_dtype]
    # A server's precision is its own.
    of_engine = max(of_actor, _LOGPROBS[torch.bfloat16 if plan.server else settings.engine.dtype])
    with ExitStack() as stack:
        workers, engines = start(plan, scratch, stack)
        when_loaded()
        if plan.server:
            # It outlives the test, and must not keep the test's update.
            (scratch / "start").mkdir()
            workers.write_weights(scratch / "start")
            stack.callback(plan.server.load_weights, scratch / "start")
        trial = Trial(plan, workers, engines)
        groups = trial.sample(0)
        singles = unshared(groups)
        shared, before = trial.score(groups), trial.score(singles)
        together = trial.update(singles, before)
        one_by_one = trial.update(singles, before, fillers=_RESPONSES_PER_PASS - 1)
        gaps = [
            Gap(ENGINE, "log-probs", _engine_gap(groups, before), of_engine),
            Gap(SHARING, "gradient", _relative(trial.update(groups, before), together), of_gradient),
            Gap(SPLITTING, "gradient", _relative(one_by_one, together), of_gradient),
        ]
        moves = _moves(trial, singles, before, _MOVEMENT * of_engine)
        # The first that rounding does not explain, since a large update may overshoot.
        moved = next(after for after in moves if _gap(before, after) >= of_actor)
        gaps.append(Gap(DIRECTION, "movement against them", _against(singles, moved - before), _AGAINST))
        fresh = unshared(trial.sample(1))
        later = _engine_gap(fresh, trial.score(fresh))
        workers.export(scratch / "model")
    return _Observed(
        [*gaps, Gap(ENGINE, "log-probs after an update", later, of_engine)], groups, shared, moves[-1]
    )


def _moves(trial: Trial, groups: list[Group], before: Tensor, enough: float) -> list[Tensor]:
    """Update at rising rates until the log-probs have changed `enough`. Returns them after each update."""
    moves = []
    for rate in _RATES:
        trial.update(groups, before, rate)
        moves.append(after := trial.score(groups))
        if _gap(before, after) >= enough:
            return moves
    raise UserError(
        f"In the self-test, {len(_RATES)} updates at rates up to {_RATES[-1]:.2g} changed the log-probs by "
        f"only {_gap(before, after):.2g}, so the run would learn nothing. Check the loss and the model's "
        "weights."
    )


def _against(groups: list[Group], change: Tensor) -> float:
    """The share of the log-probs' change, weighted by the advantages, that has the wrong sign."""
    gains = advantages_of(groups) * change
    return (gains.clamp_max(0).abs().sum() / gains.abs().sum()).item()


def _gap(one: Tensor, other: Tensor) -> float:
    return (one - other).abs().mean().item()


def _engine_gap(groups: Sequence[Group], logprobs: Tensor) -> float:
    sampled = Batch.of(groups).rollout_logprobs
    assert sampled is not None
    return _gap(sampled, logprobs)


def _relative(norm: float, expected: float) -> float:
    return abs(norm - expected) / expected if expected else math.inf
