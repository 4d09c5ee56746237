"""Length penalties, which apply whichever sources scored a response."""

from dataclasses import dataclass

from reward.records import Sample, Score


@dataclass(frozen=True)
class Overlong:
    """DAPO's overlong penalty (Yu et al. 2025). It grows from 0 to `factor` over the last `buffer` tokens."""

    max_length: int
    buffer: int
    factor: float
    log: bool


def penalise(score: Score, sample: Sample, overlong: Overlong | None, missing_eos_penalty: float) -> Score:
    value, components = score.value, score.parts
    if overlong is not None:
        excess = sample.tokens - (overlong.max_length - overlong.buffer)
        overlong_reward = min(0.0, -overlong.factor * excess / overlong.buffer)
        value += overlong_reward
        if overlong.log:
            components = components | {"overlong_reward": overlong_reward, "overlong": overlong_reward < 0}
    if not sample.ended:
        value -= missing_eos_penalty
    return Score(value, components, before_penalties=score.value, seed=sample.seed)
