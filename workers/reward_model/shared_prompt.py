"""A reward model that reads a prompt once for all its responses, if its template begins with the prompt."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from workers.model.families import is_builtin, is_wrapped
from workers.model.layers.rotary_scaling import uses_longrope
from workers.model.policy import Policy
from workers.model.sharing import unpacked_reason_for
from workers.packing import GroupShape, Pack, TokenBudget, plan_micro_batches


def can_share(network: PreTrainedModel) -> bool:
    """It must be a decoder that is read at one token, by a linear head."""
    config = network.config
    return (
        not is_wrapped(config)
        # Each input has the frequencies of its own length, as when the model was trained.
        and not uses_longrope(config)
        and is_builtin(network)
        and type(network).__name__.endswith("ForSequenceClassification")
        and hasattr(network, "score")
        and unpacked_reason_for(config) is None
    )


def runs_with_a_prefix(inputs: Sequence[list[int]]) -> list[tuple[list[int], int]]:
    """Sets of the inputs' indices, each with the number of first tokens that its inputs share.

    Only tokens are compared, so any template is served. Every input keeps a last token of its own.
    The sorted inputs are cut where that saves the most tokens. Joining them one by one would not do:
    once a run shares only the template's first tokens, every later input seems to gain by joining it.
    """
    order = sorted(range(len(inputs)), key=inputs.__getitem__)
    with_next = np.array([_common(inputs[a], inputs[b]) for a, b in pairwise(order)], dtype=np.int64)
    # For the first so many inputs: the most tokens saved, and the size and prefix of the last run then.
    saved, last_runs = np.zeros(len(order) + 1, dtype=np.int64), [(0, 0)]
    for last in range(len(order)):
        # By the number of earlier inputs in the last one's run.
        lengths = np.concatenate([[0], np.minimum.accumulate(with_next[:last][::-1])])
        totals = saved[last::-1] + lengths * np.arange(last + 1)
        earlier = int(totals.argmax())
        saved[last + 1] = totals[earlier]
        last_runs.append((earlier + 1, int(lengths[earlier])))
    runs, end = [], len(order)
    while end:
        size, length = last_runs[end]
        runs.append((order[end - size : end], length))
        end -= size
    return runs[::-1]


def _common(one: list[int], other: list[int]) -> int:
    pairs = zip(one[:-1], other[:-1], strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(one), len(other)) - 1)


class SharingScorer:
    def __init__(self, network: PreTrainedModel, budget: TokenBudget) -> None:
        self._policy, self._head, self._budget = Policy(network), network.get_submodule("score"), budget

    @torch.inference_mode()
    def logits(self, inputs: Sequence[list[int]]) -> Tensor:
        """[inputs, labels], at each input's last token."""
        runs, logits = runs_with_a_prefix(inputs), dict[int, Tensor]()
        # A shape counts one token more than its inputs, as a response's last is not an input.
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
            hidden = self._policy.hidden_states(self._policy.feed(pack), self._policy.mixers(pack))
            # Indexing by a list would wait for the device, which then idles while the next pack is made.
            places = torch.tensor(list(ends.values())).to(hidden.device, non_blocking=True)
            logits.update(zip(ends, self._head(hidden.index_select(0, places)), strict=True))
        return torch.stack([logits[index] for index in range(len(inputs))])
