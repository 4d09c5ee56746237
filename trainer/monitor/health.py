"""Training health checks: signs in a run's scores and metrics that it is not learning what it should."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from trainer.base.metric_names import core_means
from trainer.config.keys import ACTOR, ROLLOUT
from trainer.config.model_schema import Rollout
from trainer.monitor import trends
from trainer.monitor.constant_rewards import ConstantRewards
from trainer.rollout.scoring import ScoredGroup

# A state is warned of once it has lasted so many steps. A model that learns leaves its first ones sooner.
_LASTING, _FEW_STEPS = 10, 3
# From this share of the way between the lowest reward and the highest, the task counts as solved.
_SOLVED = 0.75
# Half is usual with a right-or-wrong reward. At this share, the batch is a quarter of its size in effect.
_MOSTLY_ZERO_VARIANCE = 0.75
_MOSTLY_TRUNCATED = 0.5
# Of the entropy in the first steps. Learning a format alone takes away most of it.
_COLLAPSED = 0.1
# The mean log-prob gap between rollout and actor that rounding does not explain, by the lower precision.
_LARGE_GAP = {"float32": 0.01, "float16": 0.03, "bfloat16": 0.1}
_GAP_GROWTH, _GAP_STEPS = 3, 5
# A smaller fall in validation, as a share of the score's range, is not worth a warning.
_LEAST_FALL = 0.05


@dataclass(frozen=True)
class HealthSettings:
    rollout: Rollout
    actor_dtype: str
    reward_sources: Sequence[str]
    responses_per_step: int
    max_response_length: int
    # Whether the loss, and so the logged entropy, is a sum over each response's tokens.
    sums_over_tokens: bool
    # Whether a zero-variance group teaches nothing, as it has neither advantages nor a teacher.
    compares_within_groups: bool
    may_be_stale: bool
    has_importance_weights: bool
    # False where a teacher's loss is the whole loss.
    trains_on_rewards: bool = True


class HealthChecks:
    def __init__(self, settings: HealthSettings, outdated: Mapping[str, int] | None = None) -> None:
        """`outdated` has, for the start of a metric's name, the last step that had other settings for it."""
        self._settings, self._rollout, self._outdated = settings, settings.rollout, outdated or {}
        self._constants = ConstantRewards(settings.reward_sources, settings.responses_per_step)
        self._curves: dict[str, array[float]] = defaultdict(lambda: array("d"))
        # The scores of single responses so far.
        self._lowest, self._highest = math.inf, -math.inf
        self._validates_accuracy = False
        self._warned: set[str] = set()

    def see_scores(self, batch: Sequence[ScoredGroup]) -> None:
        self._constants.see([score for item in batch for score in item.scores])

    def recall(self, lines: Iterable[Mapping[str, float | None]], given: Iterable[str]) -> None:
        """Go on from the lines of metrics.jsonl, and from the names of the warnings that were given."""
        self._warned.update(given)
        for line in lines:
            step = int(line["step"] or 0)
            self._constants.recall(metrics := self._usable(step, line))
            self._record(step, metrics)

    def warnings(self, step: int, metrics: Mapping[str, float]) -> Iterator[tuple[str | None, str]]:
        """Record a logged step, and return its new warnings as names and texts. A name comes only once."""
        metrics, texts = self._usable(step, metrics), dict[str, str | None]()
        self._record(step, metrics)
        skipped = metrics.get("actor/skipped_updates", 0) + metrics.get("critic/skipped_updates", 0)
        if "critic/score/mean" in metrics:
            if self._settings.trains_on_rewards:
                texts |= self._constants.warnings(is_solved=self._is_solved)
                texts["flat_groups"] = self._zero_variance_groups()
                texts["cut_responses"] = self._truncated_responses()
                texts["entropy_collapse"] = self._entropy_collapse()
            texts |= {
                "all_masked": self._all_masked(step, metrics),
                "sampler_gap": self._large_gap(step, metrics),
            }
            if not texts["sampler_gap"] and "sampler_gap" not in self._warned:
                texts["growing_sampler_gap"] = self._growing_gap()
        if core_means(metrics) and self._settings.trains_on_rewards:
            texts["validation_falls"] = self._validation_falls()
        new = {name: text for name, text in texts.items() if text and name not in self._warned}
        self._warned |= new.keys()
        skips = f"At step {step}, {skipped} updates were skipped, as their gradient was not finite."
        return iter([*new.items(), *([(None, skips)] if skipped else [])])

    def _usable(self, step: int, metrics: Mapping[str, float | None]) -> dict[str, float]:
        outdated = tuple(prefix for prefix, last in self._outdated.items() if step <= last)
        return {
            name: value
            for name, value in metrics.items()
            if value is not None and math.isfinite(value) and not name.startswith(outdated)
        }

    def _add(self, **values: float | None) -> None:
        for name, value in values.items():
            if value is not None:
                self._curves[name].append(value)

    def _record(self, step: int, metrics: Mapping[str, float]) -> None:
        if (score := metrics.get("critic/score/mean")) is not None:
            self._lowest = min(self._lowest, metrics.get("critic/score/min", score))
            self._highest = max(self._highest, metrics.get("critic/score/max", score))
            accuracy = metrics.get("reward/acc/mean")
            # A function's bare number is recorded as `acc` too.
            is_accuracy = accuracy is not None and 0 <= accuracy <= 1 and not math.isclose(accuracy, score)
            self._add(step=step, score=score, accuracy=accuracy if is_accuracy else 1)
        if validated := core_means(metrics):
            self._validates_accuracy = all("/acc/mean@" in name for name in validated)
            self._add(validation_step=step, validation=fmean(validated.values()))
        self._add(zero_variance=metrics.get("training/flat_group_ratio"))
        self._add(truncated=metrics.get("response_length/clip_ratio"))
        if (tokens := metrics.get("training/trained_tokens")) and "actor/entropy" in metrics:
            # Otherwise shorter responses would pass for a lower entropy.
            self._add(entropy=metrics["actor/entropy"] / (tokens if self._settings.sums_over_tokens else 1))
        # A run that may be stale has fresh steps too, whose gap is rounding alone.
        if not self._settings.may_be_stale or metrics.get("rollout/staleness/max"):
            self._add(gap=metrics.get("training/rollout_logprobs_diff_mean"))

    def _lasting(self, name: str) -> Sequence[float]:
        """The latest values, or none while there are too few."""
        curve = self._curves[name]
        return curve[-_LASTING:] if len(curve) >= _LASTING else ()

    def _solves(self, steps: slice) -> bool:
        # Scores that have stayed below 1 are taken to be partial marks.
        best = max(self._highest, 1) if self._highest > 0 else self._highest
        worst = min(self._lowest, 0) if self._lowest == best else self._lowest
        score, accuracy = (fmean(self._curves[name][steps]) for name in ("score", "accuracy"))
        return best > worst and min((score - worst) / (best - worst), accuracy) >= _SOLVED

    @property
    def _is_solved(self) -> bool:
        # The longer mean lags a quick rise, and the shorter one is noisy.
        return any(self._solves(slice(-steps, None)) for steps in (_FEW_STEPS, _LASTING))

    @staticmethod
    def _all_masked(step: int, metrics: Mapping[str, float]) -> str | None:
        if metrics.get("training/trained_tokens") != 0:
            return None
        return (
            f"At step {step}, every response was cut off and masked, so nothing was trained on. "
            "Raise data.max_response_length, or turn algorithm.mask_truncated_responses off."
        )

    def _zero_variance_groups(self) -> str | None:
        ratios = self._lasting("zero_variance") if self._settings.compares_within_groups else ()
        if not ratios or fmean(ratios) < _MOSTLY_ZERO_VARIANCE or self._constants.total_is_constant:
            return None
        advice = f"Raise {ROLLOUT}.n or {ROLLOUT}.temperature, or give partial marks"
        if self._is_solved:
            if not self._solves(slice(1)):
                return None
            advice = "The model could do these rows from the start. Give harder ones in data.train_files"
        return (
            f"In the last {_LASTING} steps, {fmean(ratios):.0%} of the groups had one score for all their "
            f"responses, so they taught nothing. {advice}, or replace such groups with "
            "algorithm.filter_groups.enable=true."
        )

    def _truncated_responses(self) -> str | None:
        ratios = self._lasting("truncated")
        if not ratios or min(ratios) <= _MOSTLY_TRUNCATED or self._rollout.ignore_eos:
            return None
        return (
            f"In the last {_LASTING} steps, {fmean(ratios):.0%} of the responses ran into "
            f"data.max_response_length={self._settings.max_response_length}, so the reward saw no ending. "
            "Raise it, or teach the model to finish with reward.missing_eos_penalty or "
            "reward.reward_kwargs.overlong_buffer_cfg."
        )

    def _entropy_collapse(self) -> str | None:
        if not (latest := self._lasting("entropy")) or self._is_solved:
            return None
        first = fmean(self._curves["entropy"][:_FEW_STEPS])
        if fmean(latest) >= _COLLAPSED * first:
            return None
        return (
            f"The entropy has fallen to {fmean(latest) / first:.1%} of its first value with the task not "
            f"solved, so the model has stopped trying other answers. Lower {ACTOR}.optim.lr, or set "
            f"{ACTOR}.entropy_coeff or {ACTOR}.use_kl_loss=true, and go back to an earlier checkpoint."
        )

    @property
    def _gap_limit(self) -> float | None:
        """The largest harmless gap. vLLM's log-probs are after top-p, and top-k or min-p leave no bound."""
        rollout = self._rollout
        rounding = max(_LARGE_GAP[name] for name in (self._settings.actor_dtype, rollout.dtype))
        if rollout.name != "vllm":
            return rounding
        return None if rollout.top_k > 0 or rollout.min_p else rounding - math.log(rollout.top_p)

    def _large_gap(self, step: int, metrics: Mapping[str, float]) -> str | None:
        gap, limit = metrics.get("training/rollout_logprobs_diff_mean", 0), self._gap_limit
        is_stale = self._settings.may_be_stale and metrics.get("rollout/staleness/max")
        if limit is None or gap <= limit or is_stale:
            return None
        return (
            f"At step {step}, the rollout log-probs are {gap:.3g} from the actor's on average, so the "
            f"responses are not quite the policy's. {self._gap_advice()}"
        )

    def _growing_gap(self) -> str | None:
        if len(gaps := self._curves["gap"]) < 2 * _GAP_STEPS:
            return None
        first, latest = median(gaps[:_GAP_STEPS]), median(gaps[-_GAP_STEPS:])
        limit = None if self._settings.may_be_stale else self._gap_limit
        harmless = limit / _GAP_GROWTH if limit else max(_LARGE_GAP.values())
        if latest <= max(_GAP_GROWTH * first, harmless):
            return None
        advice = self._gap_advice()
        if self._settings.may_be_stale:
            advice = f"Lower {ROLLOUT}.max_staleness or {ACTOR}.optim.lr."
        elif not self._settings.has_importance_weights:
            advice += " algorithm.rollout_correction.rollout_is=token corrects for the gap."
        return (
            f"The gap between the rollout log-probs and the actor's has grown from {first:.2g} to "
            f"{latest:.2g}, which often comes before a collapse. {advice}"
        )

    def _gap_advice(self) -> str:
        rollout = self._rollout
        if rollout.server_url:
            return (
                f"Check that the server at {ROLLOUT}.server_url has the policy's architecture and precision, "
                "and no other client."
            )
        if self._settings.actor_dtype == rollout.dtype == "float32":
            other = "name=torch" if rollout.name == "vllm" else "max_num_seqs=1"
            return f"The model's generation disagrees with its forward pass. Try {ROLLOUT}.{other}."
        return f"Try float32 for {ROLLOUT}.dtype and {ACTOR}.fsdp_config.dtype."

    def _validation_falls(self) -> str | None:
        steps, values = self._curves["validation_step"], self._curves["validation"]
        scale = self._highest - self._lowest
        if self._validates_accuracy:
            scale = min(scale, 1)
        if not (fall := trends.lasting_fall(values, _LEAST_FALL * scale)):
            return None
        trained = list(zip(self._curves["step"], self._curves["score"], strict=True))
        before, after = ([s for at, s in trained if steps[span][0] <= at <= steps[span][-1]] for span in fall)
        if not trends.has_risen(before, after):
            return None
        return (
            f"Since step {steps[fall.best][-1]:.0f}, the training reward has risen from {fmean(before):.3g} "
            f"to {fmean(after):.3g} while validation has fallen from {fmean(values[fall.best]):.3g} to "
            f"{fmean(values[fall.latest]):.3g}. The model may be gaming the reward, or learning its rows by "
            "heart. Read responses with trainer.log_val_generations=3, then fix the reward, add rows, or "
            f"set {ACTOR}.use_kl_loss=true. With trainer.save_freq on, the best step is kept."
        )
