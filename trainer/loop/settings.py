"""The settings of the training step. `trainer.setup.loop_settings` reads them from a config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reward.errors import quote
from reward.records import DataRow
from trainer.algorithms.aggregation import Mode
from trainer.algorithms.schedules import Schedule
from trainer.base.errors import UserError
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
class TeacherChoice:
    """Which teacher reads a row. A single one reads all."""

    column: str
    # Each teacher's value of that column.
    keys: Sequence[str]

    @property
    def reads_columns(self) -> bool:
        return len(self.keys) > 1 and self.column != "data_source"

    def index_for(self, row: DataRow) -> int:
        if len(self.keys) == 1:
            return 0
        value = row.columns.get(self.column) if self.reads_columns else row.data_source
        if value is not None and str(value) in self.keys:
            return self.keys.index(str(value))
        found = f"has no {self.column}" if value is None else f"has {self.column} {quote(value)}"
        raise UserError(
            f"{row.where} {found}, and the teachers' keys are {', '.join(self.keys)}. Add a teacher for it "
            "under distillation.teacher_models, or name another column in distillation.teacher_key."
        )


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
    teachers: TeacherChoice | None = None
