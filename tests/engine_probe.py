"""Generate groups on any rollout engine, and an engine that tests can call in another process."""

import torch

from tests.obvious import plain_model
from trainer.rollout.groups import GroupAssembler
from workers.model.policy import Policy
from workers.rollout.torch_engine.engine import EngineLimits, TorchEngine
from workers.rollout.vllm_engine import VllmEngine

CPU = torch.device("cpu")


def generate(engine, groups, sampling, max_tokens=None):
    """Return a `Group` for each `GroupRequest`: whole, or aborted after about `max_tokens`."""
    assembler = GroupAssembler(groups, sampling)
    engine.submit(assembler.requests)
    assembler.add(engine.step(max_tokens))
    assembler.add(engine.abort([request.id for request in assembler.requests]))
    return assembler.groups


def changed_model(folder, version):
    """The folder's model, with other weights for each version."""
    model, generator = plain_model(folder), torch.Generator().manual_seed(version)
    for weight in model.parameters():
        weight.data = weight.data + 0.05 * torch.randn(weight.shape, generator=generator)
    return model


class EngineProbe:
    def __init__(self, arguments, ranks):
        self._folder, settings, end_ids = arguments
        if settings.name == "vllm":
            self.engine = VllmEngine(self._folder, False, CPU, settings, end_ids)
        else:
            blank = Policy.load(self._folder, torch.float32, CPU, False)
            policy = blank.with_weights(map(torch.empty_like, blank.parameters()))
            self.engine = TorchEngine(policy, end_ids, EngineLimits(settings.max_sequences, 8192, 2**30))

    def load(self, version, leave_out=None):
        weights = changed_model(self._folder, version).named_parameters()
        self.engine.load_weights([pair for pair in weights if pair[0] != leave_out], version)
