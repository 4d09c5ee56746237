"""The settings of the training step. `trainer.setup.loop_settings` reads them from a config."""

from collections.abc import Mapping
from dataclasses import dataclass

from trainer.algorithms.aggregation import Mode
from trainer.algorithms.schedules import Schedule
from trainer.rollout.collector import CollectorSettings
from workers.interfaces import Role
from workers.requests import SamplingParams


@dataclass(frozen=True)
class UpdateSettings:
    """How one role is trained."""

    # The config section, for messages.
    section: str
    # In groups.
    mini_batch_size: int
    epochs: int
    shuffles: bool
    lr: float
    schedule: Schedule
    aggregation: Mode
    # The actor waits for a critic's warm-up, and its schedule begins here.
    first_step: int = 1
    # The critic's alone.
    value_clip: float = 0.0


@dataclass(frozen=True)
class ValidationSettings:
    sampling: SamplingParams
    seed: int
    # Whether responses may go without a score, so that their number is a metric.
    skips_failures: bool


@dataclass(frozen=True)
class LoopSettings:
    seed: int
    total_steps: int
    collector: CollectorSettings
    updates: Mapping[Role, UpdateSettings]
    validation: ValidationSettings
    max_prompt_length: int
    # Whether the next batch is generated during the updates, and whether even during the last step's.
    prefetches: bool
    prefetches_after_last_step: bool
