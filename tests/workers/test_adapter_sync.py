"""A training worker sends its adapter to a rollout worker in another thread, over gloo."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from benchmarks.support.rig import plan_for
from benchmarks.support.workloads import Workload
from tests.tiny import FAMILIES, save_tiny_model
from workers.errors import WorkerError
from workers.placement.worker import ModelWorker
from workers.ranks import Ranks, open_store
from workers.rollout.weight_sync import WeightSyncGroup, WeightSyncMember
from workers.rollout.worker import RolloutWorker
from workers.training.saving import LearnerWeights


@pytest.fixture
def sync(monkeypatch):
    """Sends the actor to an engine over a new group. Returns the bytes that were broadcast."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    send_bytes, sizes = WeightSyncGroup._send_bytes, []
    monkeypatch.setattr(
        WeightSyncGroup, "_send_bytes", lambda group, data: (sizes.append(len(data)), send_bytes(group, data))
    )

    def run(actor, rollout):
        sizes.clear()
        store = open_store("127.0.0.1")
        first, second = (WeightSyncMember(Ranks(rank, 2), ("127.0.0.1", store.port), 30) for rank in (0, 1))
        with ThreadPoolExecutor(1) as other:
            arriving = other.submit(lambda: (rollout.join_weight_sync(second), rollout.receive_weights(1)))
            actor.join_weight_sync(first)
            actor.send_weights()
            arriving.result()
        return sum(sizes)

    return run


def settings_for(path, compute=torch.float32, engine=torch.float32):
    settings = plan_for(path, Workload(1, 2, 4, 4, lora_rank=1)).workers
    engine = replace(settings.engine, dtype=engine)
    return replace(settings, colocated=False, compute_dtype=compute, engine=engine)


@pytest.mark.parametrize(
    ("family", "compute", "engine"),
    [
        ("llama-tied-biased", torch.bfloat16, torch.bfloat16),
        ("llama", torch.float32, torch.bfloat16),
        ("mixtral", torch.bfloat16, torch.float32),
        ("gpt2", torch.float32, torch.float32),
    ],
)
def test_old_and_new_engines_get_the_actors_merged_weights_from_its_adapter(
    sync, model_folder, family, compute, engine
):
    settings = settings_for(model_folder(family), compute, engine)
    actor, old = ModelWorker(settings, Ranks()), RolloutWorker(settings, Ranks())
    learner, generator = actor.roles.learners["actor"], torch.Generator().manual_seed(0)
    merged = [dict(LearnerWeights(learner).merged(engine))]
    for _ in range(3):
        for master in (master for master in learner.optimizer.masters if master.requires_grad):
            master.data += 0.01 * torch.randn(master.shape, generator=generator)
        learner.optimizer.publish()
        sent = sync(actor, old)
        merged.append(dict(LearnerWeights(learner).merged(engine)))
    sync(actor, new := RolloutWorker(settings, Ranks()))

    assert any(not torch.equal(weight, merged[-2][name]) for name, weight in merged[-1].items())
    for rollout in (old, new):
        weights = dict(rollout.engine._policy.model.named_parameters())
        torch.testing.assert_close(weights, merged[-1], atol=0, rtol=0)
    assert sent < sum(weight.nbytes for weight in merged[-1].values()) / 4


def test_an_engine_whose_files_hold_another_base_is_refused(sync, tmp_path):
    path = save_tiny_model(tmp_path, **FAMILIES["llama"])
    settings = settings_for(path)
    actor = ModelWorker(settings, Ranks())
    other = save_tiny_model(tmp_path / "other", **FAMILIES["llama"] | {"initializer_range": 0.11})
    elsewhere = replace(settings, roles={"actor": replace(settings.actor, path=other)})
    with pytest.raises(WorkerError, match="holds other weights than the actor"):
        sync(actor, RolloutWorker(elsewhere, Ranks()))
