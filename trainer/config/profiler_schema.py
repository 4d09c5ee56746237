"""The type and range of `global_profiler`, and of the actor's and the rollout's `profiler`."""

from typing import Annotated, Literal

from pydantic import NonNegativeInt, PositiveInt

from trainer.config.fields import OneOrMore, Section, Text


class GlobalProfiler(Section):
    tool: Literal["torch"] | None
    steps: Annotated[list[PositiveInt], OneOrMore]
    save_path: Text | None


class Schedule(Section):
    skip_first: NonNegativeInt
    wait: NonNegativeInt
    warmup: NonNegativeInt
    active: int
    repeat: NonNegativeInt


class Trace(Section):
    contents: Annotated[list[Literal["cpu", "cuda", "memory", "shapes", "stack"]], OneOrMore]


class TrainingTrace(Trace):
    discrete: bool
    schedule: Schedule


class RolloutTools(Section):
    torch: Trace


class TrainingTools(Section):
    torch: TrainingTrace


class RoleProfiler(Section):
    enable: bool
    all_ranks: bool
    ranks: Annotated[list[NonNegativeInt], OneOrMore]


class RolloutProfiler(RoleProfiler):
    tool_config: RolloutTools


class TrainingProfiler(RoleProfiler):
    tool_config: TrainingTools
