"""Load teachers on one rank, whole or in shards, run their passes, and offload them in between."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.fsdp import register_fsdp_forward_method

from workers.errors import WorkerError
from workers.model.layers.comparison import TeacherHead
from workers.model.layers.compiling import compile_blocks
from workers.model.teacher import TeacherModel
from workers.packing import MicroBatch, Pack
from workers.ranks import Ranks
from workers.records import Batch
from workers.runtime.offload import Offloader
from workers.settings import WorkerSettings
from workers.training.sharding import load_unconverted, shard


class Teachers:
    """Some of a run's teachers, by their index in `settings.teachers`. All ranks are called together."""

    def __init__(self, indices: Iterable[int], settings: WorkerSettings, ranks: Ranks) -> None:
        self._settings, self._ranks = settings, ranks
        self.models: dict[int, TeacherModel] = {}
        self._offloaders: dict[int, Offloader] = {}
        for index in indices:
            self.models[index] = model = self._load(index)
            if settings.teachers[index].role.offloads_weights:
                self._offloaders[index] = Offloader(model.parameters, frozen=True)
            self._rest(index)

    def read(self, index: int, batch: Batch, planned: list[MicroBatch] | None = None) -> Batch:
        """Run a teacher on a batch. The result has no groups, and that teacher's fields on the CPU."""
        model, reading = self._wake(index), self._settings.teacher_reading
        assert reading is not None
        budget, fields = self._settings.teachers[index].role.score_budget, dict[str, Tensor]()
        for micro_batch in planned or model.micro_batches(dict(enumerate(batch.groups)), budget):
            part = model.read(Pack.of(batch.groups, micro_batch), reading)
            if rows := micro_batch.rows_in(batch):
                batch.fill(fields, rows, part)
        self._rest(index)
        # Only now, since the other ranks need this one for every pass.
        if not all(map(_is_finite, fields.values())):
            raise self._not_finite(index)
        return Batch([], batch.loss_mask).with_tensors(fields)

    def head(self, index: int) -> TeacherHead:
        """Return a teacher's whole head, on the device."""
        assert self._settings.teacher_reading is not None
        head = self._wake(index).head(self._settings.teacher_reading.vocabulary)
        if index in self._offloaders:
            head = head._replace(weight=head.weight.clone())
        self._rest(index)
        return head

    def head_for_driver(self, index: int) -> TeacherHead | None:
        """All ranks gather it, and the first returns it."""
        head = self.head(index)
        return None if self._ranks.rank else head._replace(weight=head.weight.cpu())

    def _not_finite(self, index: int) -> WorkerError:
        teacher, remedy = self._settings.teachers[index], "Check its weights."
        if self._settings.compute_dtype == torch.float16:
            remedy = "It may exceed float16's range: set actor_rollout_ref.actor.fsdp_config.dtype=bfloat16."
        return WorkerError(
            f"{teacher.section}.model_path={teacher.role.path} gave values that are not finite. {remedy}"
        )

    def _load(self, index: int) -> TeacherModel:
        settings, spec = self._settings, self._settings.teachers[index].role
        dtype, is_sharded = settings.compute_dtype, self._ranks.size > 1 or spec.sharding.on_host
        if is_sharded:
            model = load_unconverted(spec.path, dtype, spec.trust_remote_code, TeacherModel)
        else:
            model = TeacherModel.load(spec.path, dtype, settings.device, spec.trust_remote_code)
        assert isinstance(model, TeacherModel)
        model.read_images(spec.images).for_sequences_of(settings.engine.longest).requires_grad_(False)
        if is_sharded:
            shard(model, settings.device, spec.sharding, dtype, dtype)
            for method in ("read", "head"):
                register_fsdp_forward_method(model, method)
        if spec.sharding.compiles:
            compile_blocks(model.blocks())
        return model

    def _wake(self, index: int) -> TeacherModel:
        if offloader := self._offloaders.get(index):
            offloader.onload()
        return self.models[index]

    def _rest(self, index: int) -> None:
        self.models[index].release_gathered_weights()
        if offloader := self._offloaders.get(index):
            offloader.offload()


def _is_finite(values: Tensor) -> bool:
    """A NaN reaches both extremes, which take no copy of a step's hidden states."""
    return all(extreme.isfinite() for extreme in values.aminmax())
