"""A run's own planner, but for a machine that need not be the run's, and rows that may be many or bad."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress

from reward.mix import Mix, Term
from trainer.base.errors import UserError
from trainer.check.findings import MISTAKES, Findings
from trainer.check.rows import Reading, RowSample, read_rows, sample_rows
from trainer.config.keys import ROLLOUT, Flat
from trainer.config.schema import Config
from trainer.data.rows import truth_readers
from trainer.setup import engines
from trainer.setup.machine import require_gpus, visible_gpus
from trainer.setup.plan import Planner
from trainer.setup.rewards import LocalModels, build_term, mix_of
from trainer.setup.steps import step


class CheckPlanner(Planner):
    def __init__(self, requested: Config, stack: ExitStack, findings: Findings, *, runs_here: bool) -> None:
        super().__init__(requested, stack)
        self._findings, self._runs_here = findings, runs_here
        # The sources that could be built, by their section.
        self.terms: dict[str, Term] = {}
        self.readings: list[Reading] = []

    def varied(self, values: Flat) -> "CheckPlanner":
        """The same rows and model under other settings of the workers."""
        again = (
            "cluster",
            "engine",
            "workers",
            *(["lora"] if any(".lora_" in key for key in values) else []),
        )
        other = self.redone(*again, config=self.config.replace(values))
        other.notes = []
        return other

    @step
    def machine_check(self) -> None:
        config, unchecked = self.config, self._findings.unchecked
        if self.requested.trainer.device == "auto" and config.trainer.device == "cpu":
            unchecked.append("A run on a GPU: trainer.device=auto means cpu here. Add trainer.device=cuda.")
        try:
            require_gpus(self.requested, config)
        except UserError:
            if self._runs_here:
                raise
        else:
            engines.require_vllm(config)
            if config.ray_address == "local":
                return
        if not self._runs_here:
            unchecked += _unseen_machine(self.requested, config)

    @step
    def rewards(self) -> tuple[Mix, LocalModels]:
        models = LocalModels()
        for section in self.config.reward.by_section:
            with self._findings.noting():
                self.terms[section] = build_term(self.config, section, models, self.stack)
        if len(self.terms) < len(self.config.reward.by_section):
            raise UserError(self._findings.problems[-1])
        return mix_of(self.config, list(self.terms.values())), models

    def load_rows(self, files: Sequence[str], max_samples: int) -> RowSample:
        data, readers = self.config.data, truth_readers(self.config)
        reading = read_rows(files, max_samples, data, self.config.data_seed, self._findings, readers)
        self.readings.append(reading)
        rows = sample_rows(reading, data, self.renderer, self._findings)
        self.notes += [note for note in rows.notes if note not in self.notes]
        return rows

    @step
    def training_rows(self) -> int:
        assert isinstance(self.training, RowSample)
        return self.training.kept

    @step
    def reward_check(self) -> None:
        """`trainer.check.rewards` does this, a row and a source at a time."""

    def sample(self, name: str) -> RowSample | None:
        """The `training` or `validation` rows, if they could be read."""
        with suppress(*MISTAKES):
            return getattr(self, name)
        return None

    @step
    def most_images(self) -> int:
        sets = filter(None, map(self.sample, ("training", "validation")))
        return max((rows.prompts.most_images for rows in sets), default=0)

    @step
    def longest_prompts(self) -> tuple[int, int]:
        """Where the rows do not tell, the limit stands in."""
        limit = self.config.data.max_prompt_length

        def longest(rows: RowSample | None) -> int:
            if rows is None or (not rows.is_whole and rows.most_tokens > limit):
                return limit
            return max((len(prompt.token_ids) for prompt in rows.prompts.extremes), default=0)

        training, validation = longest(self.sample("training")), longest(self.sample("validation"))
        return training, max(training, validation)


def _unseen_machine(requested: Config, config: Config) -> list[str]:
    trainer, rollout = config.trainer, config.actor_rollout_ref.rollout
    kind = "GPUs" if trainer.device == "cuda" else "CPU workers"
    lines = [
        f"Whether {trainer.nnodes} x {trainer.n_gpus_per_node} {kind} and any further pools are there, and "
        f"see the model and the run folder. This machine has {visible_gpus() or 'no'} "
        f"GPU{'s' * (visible_gpus() > 1)}."
    ]
    if trainer.device == "cuda" and not requested.trainer.n_gpus_per_node:
        lines.append(
            "The number of GPUs a node, which a run takes from its machine. Set trainer.n_gpus_per_node."
        )
    on_vllm = [own.rollout.name == "vllm" for own in config.reward_models.values()]
    if any(on_vllm) or (rollout.name == "vllm" and not rollout.server_url):
        lines.append("Whether the nodes have vLLM, and whether it takes this model and these settings.")
    if requested.actor_rollout_ref.rollout.name == "auto" and rollout.name == "torch" and kind == "GPUs":
        lines.append(
            f"A run on vLLM, which is not installed here. If the nodes have it, add {ROLLOUT}.name=vllm."
        )
    return lines
