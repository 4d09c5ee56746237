"""What a response loses for its length, whichever sources scored it."""

from dataclasses import dataclass

from reward.records import Sample, Score


@dataclass(frozen=True)
class Overlong:
    """DAPO's soft limit (Yu et al. 2025): from 0 at `buffer` tokens below `max_length`, to `factor` at it."""

    max_length: int
    buffer: int
    factor: float
    log: bool


def penalise(score: Score, answer: Sample, overlong: Overlong | None, missing_eos_penalty: float) -> Score:
    value, parts = score.value, score.parts
    if overlong is not None:
        excess = answer.tokens - (overlong.max_length - overlong.buffer)
        change = min(0.0, -overlong.factor * excess / overlong.buffer)
        value += change
        if overlong.log:
            parts = parts | {"overlong_reward": change, "overlong": change < 0}
    if not answer.ended:
        value -= missing_eos_penalty
    return Score(value, parts, before_penalties=score.value, seed=answer.seed)
