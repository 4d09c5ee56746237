"""What is on the device in each phase of a step."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.tiny import save_tiny_model
from workers.actor import Actor
from workers.hybrid import HybridWorker
from workers.offload import Parking
from workers.policy import Policy
from workers.reward_worker import RewardWorker, _OnTorch
from workers.rollout.torch_engine import TorchEngine


def is_resident(tensors):
    return any(tensor.untyped_storage().nbytes() for tensor in tensors)


def test_parked_tensors_hold_no_memory_and_come_back_with_their_views(device):
    whole = torch.arange(12.0, device=device)
    tensors = [whole[4:].view(2, 4), whole, torch.ones(3, dtype=torch.bfloat16, device=device)]
    expected = [tensor.clone() for tensor in tensors]
    parking = Parking(lambda: tensors)
    for _ in range(2):
        parking.park()
        parking.park()
        assert not is_resident(tensors)
        parking.fetch()
        assert all(map(torch.equal, tensors, expected))
    assert tensors[0].data_ptr() == whole[4:].data_ptr()


@pytest.mark.parametrize("offload", [True, False])
def test_each_phase_has_only_its_own_parts_on_the_device(train, tmp_path, monkeypatch, offload, device):
    held, phases = SimpleNamespace(), {}

    def keep(kind, name):
        build = kind.__init__
        monkeypatch.setattr(kind, "__init__", lambda self, *a: setattr(held, name, self) or build(self, *a))

    def watch(kind, method, phase):
        call = getattr(kind, method)

        def watched(*arguments):
            parts = {
                "actor": held.worker._actor.policy.parameters(),
                "optimizer": held.worker._actor.optimizer.moments(),
                "reference": held.worker._reference.parameters(),
                "sampler": held.worker._engine._policy.parameters(),
                "judge": held.judge._engine._network.parameters(),
            }
            phases[phase] = {name for name, tensors in parts.items() if is_resident(tensors)}
            return call(*arguments)

        monkeypatch.setattr(kind, method, watched)

    keep(HybridWorker, "worker")
    keep(RewardWorker, "judge")
    watch(TorchEngine, "decode", "sampling")
    watch(_OnTorch, "scores", "reward")
    watch(Policy, "score", "reference")
    watch(Actor, "backward", "update")
    save_tiny_model(tmp_path / "rm", auto_class=AutoModelForSequenceClassification, num_labels=1)
    train(
        *(
            f"{key}_offload={offload}"
            for key in ("A.fsdp_config.param", "A.fsdp_config.optimizer", "F.fsdp_config.param")
        ),
        *(f"{section}.free_cache_engine={offload}" for section in ("R", "RM.rollout")),
        *(
            "FN.path=null",
            "RM.enable=true",
            "RM.model_path=rm",
            "A.use_kl_loss=true",
            f"trainer.device={device}",
        ),
        # In the files' own precision, the weights would be mappings of those files, which stay.
        *("A.fsdp_config.dtype=bf16", "RM.rollout.dtype=bf16"),
    )
    own = {
        "sampling": {"sampler"},
        "reward": {"judge"},
        "reference": {"reference"},
        "update": {"actor", "optimizer"},
    }
    assert phases == (own if offload else dict.fromkeys(own, set().union(*own.values())))
