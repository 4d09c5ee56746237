"""Signs in a run's scores and metrics that it is not learning what it should."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from trainer.config.keys import ACTOR, ROLLOUT
from trainer.config.schema import Config
from trainer.scoring import ScoredGroup

# The mean log-prob gap between sampler and actor that rounding does not explain, by the lower precision.
_LARGE_GAP = {"float32": 0.01, "bfloat16": 0.1}
# A reward is called constant once it has given one value in so many steps.
_CONSTANT_STEPS = 3


class Signals:
    def __init__(self, config: Config) -> None:
        self._config = config
        # For the reward and each of its sources: the one value seen so far, or None once it has varied.
        self._only_value: dict[str, float | None] = {}
        self._steps_seen = Counter[str]()

    def see_scores(self, batch: Sequence[ScoredGroup]) -> None:
        scores = [score for item in batch for score in item.scores]
        sources = self._config.reward.sources
        found = {
            f"The reward source {name}": [s.parts[key] for s in scores if key in s.parts]
            for name in sources
            if (key := f"{name}/score")
        }
        for name, values in (found or {"The reward": [score.before_penalties for score in scores]}).items():
            if values:
                first = self._only_value.setdefault(name, values[0])
                self._only_value[name] = first if all(value == first for value in values) else None
                self._steps_seen[name] += 1

    def warnings(self, step: int, metrics: Mapping[str, float]) -> Iterator[tuple[str | None, str]]:
        """Each with a name, if it is to be shown only once."""
        for name, value in self._only_value.items():
            if value is not None and self._steps_seen[name] >= _CONSTANT_STEPS:
                yield (
                    name,
                    (
                        f"{name} has given {value:g} to every response for {self._steps_seen[name]} steps, "
                        "so it teaches nothing. Look at some responses with "
                        "trainer.log_train_generations=3, and check that the prompt asks for the format "
                        "that the reward reads."
                    ),
                )
        if not metrics["training/trained_tokens"]:
            yield (
                "masked",
                (
                    f"At step {step}, every response was cut off and masked, so nothing was trained on. "
                    "Raise data.max_response_length, or turn algorithm.mask_truncated_responses off."
                ),
            )
        if gap := self._sampler_gap(step, metrics):
            yield "gap", gap
        if skipped := metrics["actor/skipped_updates"] + metrics.get("critic/skipped_updates", 0):
            yield None, f"At step {step}, {skipped} updates were skipped, as their gradient was not finite."

    def _sampler_gap(self, step: int, metrics: Mapping[str, float]) -> str | None:
        actor, rollout = self._config.actor_rollout_ref.actor, self._config.actor_rollout_ref.rollout
        gap, precisions = (
            metrics.get("training/rollout_logprobs_diff_mean", 0),
            {actor.fsdp_config.dtype, rollout.dtype},
        )
        on_vllm = rollout.name == "vllm"
        # vLLM's log-probs are from after top-k and top-p, and stale ones from earlier weights.
        if (rollout.max_staleness and metrics["rollout/staleness/max"]) or (on_vllm and rollout.top_k > 0):
            return None
        if gap <= max(_LARGE_GAP[name] for name in precisions) - (math.log(rollout.top_p) if on_vllm else 0):
            return None
        advice = f"Try float32 for {ROLLOUT}.dtype and {ACTOR}.fsdp_config.dtype."
        if rollout.server_url:
            advice = "Check that the server has the policy's architecture and precision, and no other client."
        elif precisions == {"float32"}:
            other = "name=torch" if on_vllm else "max_num_seqs=1"
            advice = f"The model's generation disagrees with its forward pass. Try {ROLLOUT}.{other}."
        return (
            f"At step {step}, the sampler's log-probs are {gap:.3g} from the actor's on average, so the "
            f"responses are not quite the policy's. {advice}"
        )
