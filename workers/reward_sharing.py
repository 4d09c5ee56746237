"""A reward model that reads a prompt once for all its responses, if its template begins with the prompt."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from workers.attention import PackedAttention
from workers.families import SHARED_PROMPT_MODEL_TYPES, plain_path_reason
from workers.packing import Budget, GroupShape, Pack, plan_micro_batches
from workers.policy import Policy


def can_share(network: PreTrainedModel) -> bool:
    """It must be a decoder that is read at one token, by a linear head."""
    config, kind = network.config, type(network)
    return (
        config.model_type in SHARED_PROMPT_MODEL_TYPES
        and plain_path_reason(config) is None
        and kind.__module__.startswith("transformers.")
        and kind.__name__.endswith("ForSequenceClassification")
    )


def runs_with_a_prefix(inputs: Sequence[list[int]]) -> list[tuple[list[int], int]]:
    """Sets of the inputs' indices, each with the number of first tokens that its inputs have in common.

    Only tokens are compared, so any template is served. Every input keeps a last token of its own.
    """
    runs: list[tuple[list[int], int]] = []
    for index in sorted(range(len(inputs)), key=inputs.__getitem__):
        own = inputs[index]
        if runs:
            members, length = runs[-1]
            pairs = zip(inputs[members[0]][:length], own[:-1], strict=False)
            common = next((i for i, (a, b) in enumerate(pairs) if a != b), min(length, len(own) - 1))
            # It joins if more tokens are then saved than before.
            if common * len(members) > length * (len(members) - 1):
                runs[-1] = ([*members, index], common)
                continue
        runs.append(([index], len(own) - 1))
    return runs


class SharingScorer:
    def __init__(self, network: PreTrainedModel, budget: Budget) -> None:
        self._policy, self._head, self._budget = Policy(network), network.get_submodule("score"), budget

    @torch.inference_mode()
    def logits(self, inputs: Sequence[list[int]]) -> Tensor:
        """[inputs, labels], at each input's last token."""
        runs, found = runs_with_a_prefix(inputs), dict[int, Tensor]()
        # A shape counts one token more than is fed, as a response's last is not.
        shapes = {
            run: GroupShape(length, [len(inputs[i]) - length + 1 for i in members])
            for run, (members, length) in enumerate(runs)
        }
        for batch in plan_micro_batches(shapes, self._budget):
            pack, ends = Pack(), dict[int, int]()
            for run, chosen in batch.pieces:
                members, length = runs[run]
                prefix = pack.add(inputs[members[0]][:length])
                ends |= {members[i]: pack.append(inputs[members[i]][length:], prefix)[-1] for i in chosen}
            attention = PackedAttention(pack.segments, self._policy.device)
            hidden = self._policy.hidden_states(self._policy.feed(pack), attention)
            found.update(zip(ends, self._head(hidden[list(ends.values())]), strict=True))
        return torch.stack([found[index] for index in range(len(inputs))])
