"""Judge a watched training run by its metrics and observations. Whatever was not observed is a failure."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from benchmarks.gpu.training.cases import RESUMED_STEP, STEPS, Case
from benchmarks.gpu.training.observations import Observations

# The mean distance between two log-probs of a token that bfloat16 explains.
GAP_LIMIT = 0.05
# An update must move the log-probs by more, or stale weights would pass.
LEAST_DRIFT = 2 * GAP_LIMIT
# A reward model's mean error, over the standard deviation of its scores.
_REWARD_LIMIT = 0.1
# Of a GPU's memory, what a sleep may leave beyond what was in use before: the small model's training state,
# kernels, CUDA graphs and NCCL's buffers. An engine that is awake has a share of 0.5.
_KEPT_LIMIT = 0.1


@dataclass(frozen=True)
class Run:
    # One entry a step.
    metrics: list[dict[str, float]]
    observations: Observations

    def series(self, name: str) -> list[float]:
        """A value that is not finite is logged as null."""
        return [math.nan if step.get(name) is None else step[name] for step in self.metrics]

    def seen(self, kind: str, name: str) -> list[Any]:
        return [line[name] for line in self.observations.get(kind, ()) if line.get(name) is not None]


@dataclass(frozen=True)
class Rule:
    """There must be values, and all must lie within the bounds, which NaN does not."""

    name: str
    values: Sequence[float]
    failure: str
    least: float = -math.inf
    most: float = math.inf

    @property
    def holds(self) -> bool:
        return bool(self.values) and all(
            math.isfinite(value) and self.least <= value <= self.most for value in self.values
        )


def judge(case: Case, on_gpu: bool, run: Run, resumed: Run | None) -> dict[str, Any]:
    rules = [*_training_rules(case, run), *_tensor_rules(case, on_gpu, run)]
    skipped = []
    if on_gpu and (not case.separate_engine or case.reward_model):
        rules += _gpu_memory_rules(run)
    elif not case.separate_engine:
        skipped.append("the free memory after each sleep: it needs a GPU")
    if case.offload_policy and not on_gpu:
        skipped.append("where offload_policy keeps the model: it needs a GPU")
    if resumed:
        rules += _resume_rules(run, resumed)
    failures = [
        f"{rule.failure}: {rule.name} is {[float(f'{value:.3g}') for value in rule.values]}, "
        f"and must lie in [{rule.least:.3g}, {rule.most:.3g}]"
        for rule in rules
        if not rule.holds
    ]
    return {
        "status": "FAILED" if failures else "passed",
        "gap": max(run.seen("rollout", "gap"), default=None),
        "drift": min(run.seen("drift", "distance"), default=None),
        "failures": failures,
        "skipped": skipped,
        "measured": {rule.name: list(rule.values) for rule in rules},
    }


def _training_rules(case: Case, run: Run) -> Iterator[Rule]:
    yield Rule("steps", [len(run.metrics)], "The run did not log every step", STEPS, STEPS)
    yield Rule("grad_norm", run.series("actor/grad_norm"), "A gradient is zero or not finite", least=1e-6)
    yield Rule("gap", run.seen("rollout", "gap"), "The engine is not the actor", most=GAP_LIMIT)
    yield Rule("drift", run.seen("drift", "distance"), "An update changed too little", least=LEAST_DRIFT)
    yield Rule("export_gap", run.seen("export", "gap"), "final_model is not the actor", most=GAP_LIMIT)
    first_kl, later_kl = run.series("actor/kl_loss")[:1], run.series("actor/kl_loss")[1:]
    # Near 0, this estimator is half the squared distance.
    yield Rule("first_kl", first_kl, "The reference is not the starting policy", most=GAP_LIMIT**2)
    yield Rule("later_kl", later_kl, "The reference follows the actor", least=GAP_LIMIT**2)
    share = 1 / case.training_workers if case.uses_fsdp else 0
    shares = run.seen("worker", "sharded_share")
    yield Rule("sharded_share", shares, "FSDP2 gave a worker another share", 0.95 * share, 1.05 * share)
    if case.reward_model:
        errors = run.seen("reward", "error")
        yield Rule("reward_error", errors, "The scores are not those of transformers", most=_REWARD_LIMIT)
    if case.partial_rollout:
        yield Rule("continued", run.seen("continued", "responses"), "No response was cut and continued", 1)
        gaps = run.seen("continued", "gap")
        yield Rule("continued_gap", gaps, "A continued response is not the actor's", most=GAP_LIMIT)
        staleness = [max(run.series("rollout/staleness/max"), default=0)]
        yield Rule("staleness", staleness, "No carried response was trained on", least=1)


def _tensor_rules(case: Case, on_gpu: bool, run: Run) -> Iterator[Rule]:
    """Bytes on the device. Finding some during the update shows that the right tensors are counted."""
    on_host = {"actor": ("weights", "optimizer"), "reference": ("reference",), None: ()}[case.offload_policy]
    for part in on_host if on_gpu else ():
        yield Rule(f"{part}_bytes_in_update", run.seen("updating", part), "It is not on the host", most=0)
    for part in case.offloads:
        held = run.seen("sampling", part) + run.seen("asleep", part)
        yield Rule(f"{part}_bytes_in_rollout", held, "It was not offloaded", most=0)
        if part != "reference":
            yield Rule(f"{part}_bytes_in_update", run.seen("updating", part), "It was not onloaded", least=1)
    if case.engine == "torch" and not case.separate_engine:
        yield Rule("engine_bytes_asleep", run.seen("asleep", "engine"), "The engine kept weights", most=0)
    if case.engine == "torch" and case.reward_model:
        held = run.seen("asleep", "reward_model")
        yield Rule("reward_model_bytes_asleep", held, "The reward model kept weights", most=0)


def _gpu_memory_rules(run: Run) -> Iterator[Rule]:
    sleeps = run.observations.get("sleep", ())
    kept = [sleep["after"] - sleep["before"] for sleep in sleeps]
    yield Rule("share_kept_asleep", kept, "A sleep left the GPU's memory in use", most=_KEPT_LIMIT)
    freed = [sleep["awake"] - sleep["after"] for sleep in sleeps if "awake" in sleep]
    yield Rule("share_freed_by_sleep", freed, "A sleep returned no memory to the driver", least=1e-6)


def _resume_rules(run: Run, resumed: Run) -> Iterator[Rule]:
    """The same samples show that the weights were restored, and the same update that AdamW's state was."""
    steps = resumed.series("training/global_step")[-1:]
    yield Rule("resumed_last_step", steps, "The resumed run ended elsewhere", STEPS, STEPS)
    rollouts, expected = [len(resumed.seen("rollout", "gap"))], STEPS - RESUMED_STEP
    yield Rule("resumed_rollouts", rollouts, "The run did not start from the checkpoint", expected, expected)
    scores = zip(run.series("critic/score/mean")[-1:], resumed.series("critic/score/mean")[-1:], strict=False)
    differences = [abs(unbroken - again) for unbroken, again in scores]
    yield Rule("resumed_score_difference", differences, "The resumed run sampled otherwise", most=1e-6)
    gaps = [
        fmean(abs(one - other) for one, other in zip(unbroken, again, strict=False))
        for unbroken, again in zip(
            run.seen("final", "logprobs"), resumed.seen("final", "logprobs"), strict=False
        )
    ]
    yield Rule("resumed_gap", gaps, "The resumed run updated otherwise", most=GAP_LIMIT)
