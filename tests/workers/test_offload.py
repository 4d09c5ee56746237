"""What is on the device in each phase of a step."""

import gc
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.tiny import save_tiny_model
from workers.errors import WorkerError
from workers.model.policy import Policy
from workers.placement.worker import ModelWorker
from workers.reward_model.worker import RewardWorker, _OnTorch
from workers.rollout.torch_engine.engine import TorchEngine
from workers.runtime import offload as offloading
from workers.runtime.offload import Offloader
from workers.training.learner import Learner


def is_resident(tensors):
    return any(tensor.untyped_storage().nbytes() for tensor in tensors)


def test_offloaded_tensors_hold_no_memory_and_come_back_with_their_views(device):
    whole = torch.arange(12.0, device=device)
    tensors = [whole[4:].view(2, 4), whole, torch.ones(3, dtype=torch.bfloat16, device=device)]
    expected = [tensor.clone() for tensor in tensors]
    offloader = Offloader(lambda: tensors)
    for _ in range(2):
        offloader.offload()
        offloader.offload()
        assert not is_resident(tensors)
        offloader.onload()
        assert all(map(torch.equal, tensors, expected))
    assert tensors[0].data_ptr() == whole[4:].data_ptr()


def test_an_onload_that_failed_can_be_repeated(monkeypatch):
    tensors = [torch.full((4,), float(value)) for value in range(3)]
    offloader = Offloader(lambda: tensors)
    offloader.offload()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(offloading, "_as_bytes", lambda _: 1 / 0)
        offloader.onload()
    offloader.onload()
    assert [tensor.tolist() for tensor in tensors] == [[value] * 4 for value in range(3)]


@pytest.fixture
def cuda_runtime(monkeypatch):
    """CPU tensors count as a GPU's. `pinned` has the size of each registered buffer, by its address."""
    runtime = SimpleNamespace(pinned={}, error=0)
    runtime.cudaHostRegister = lambda address, size, _: (
        runtime.pinned.update({address: size}) or runtime.error
    )
    runtime.cudaHostUnregister = runtime.pinned.pop
    monkeypatch.setattr(offloading, "_is_on_gpu", lambda _: True)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    yield runtime
    # A buffer must be released while the stand-in is there.
    gc.collect()


def test_a_gpus_tensors_share_one_pinned_buffer_of_their_size(cuda_runtime):
    tensors = [torch.zeros(1025), torch.zeros(3, dtype=torch.bfloat16)]
    offloader, buffers = Offloader(lambda: tensors), []
    for step in range(1, 4):
        for tensor in tensors:
            tensor += 1
        offloader.offload()
        assert not is_resident(tensors)
        offloader.onload()
        assert all((tensor == step).all() for tensor in tensors)
        buffers.append(dict(cuda_runtime.pinned))
    assert list(buffers[0].values()) == [4106] and buffers[0] == buffers[1] == buffers[2]
    del offloader
    assert not cuda_runtime.pinned


def test_frozen_tensors_are_copied_to_the_host_once(cuda_runtime):
    tensor = torch.zeros(5)
    offloader = Offloader(lambda: [tensor], frozen=True)

    def round_trip(value):
        tensor.fill_(value)
        offloader.offload()
        offloader.onload()
        return tensor[0].item()

    assert (round_trip(1), round_trip(2)) == (1, 1)
    offloader.mark_changed()
    assert round_trip(3) == 3


def test_memory_that_cannot_be_pinned_is_a_clear_error(cuda_runtime):
    cuda_runtime.error, tensor = 2, torch.ones(5)
    with pytest.raises(WorkerError, match="Give the job more memory"):
        Offloader(lambda: [tensor]).offload()
    assert tensor.sum() == 5


@pytest.mark.parametrize("adapter", [[], ["M.lora_rank=2"]])
def test_offloading_to_pinned_memory_changes_no_result(train, cuda_runtime, adapter):
    options = [*adapter, "A.use_kl_loss=true", "A.fsdp_config.dtype=bf16", "trainer.total_training_steps=3"]
    parts = ("A.fsdp_config.param", "A.fsdp_config.optimizer", "F.fsdp_config.param")
    plain, offloaded = (train(*options, *(f"{part}_offload={on}" for part in parts)) for on in (False, True))
    assert offloaded.results == plain.results and torch.equal(offloaded.weights, plain.weights)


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
                "actor": held.worker.roles.models["actor"].parameters(),
                "optimizer": held.worker.roles.learners["actor"].optimizer.moments(),
                "reference": held.worker.roles.models["reference"].parameters(),
                "engine": held.worker.roles.rollout_model.parameters(),
                "judge": held.judge._engine._network.parameters(),
            }
            phases[phase] = {name for name, tensors in parts.items() if is_resident(tensors)}
            return call(*arguments)

        monkeypatch.setattr(kind, method, watched)

    keep(ModelWorker, "worker")
    keep(RewardWorker, "judge")
    watch(TorchEngine, "submit", "sampling")
    watch(_OnTorch, "scores", "reward")
    watch(Policy, "score", "reference")
    watch(Learner, "backward", "update")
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
    needed = {
        "sampling": {"engine"},
        "reward": {"judge"},
        "reference": {"reference"},
        "update": {"actor", "optimizer"},
    }
    assert phases == (needed if offload else dict.fromkeys(needed, set().union(*needed.values())))
