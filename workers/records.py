"""The records that pass between the training loop and the workers.

A `Group` is one prompt with its responses, stored as a prefix tree. A `Batch` is some groups with one value
for each generated token. Token ids are never padded, and never decoded and encoded again.
Nodes take token ids and log-probs as any sequence, and keep them as a `FlatList`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import accumulate, groupby, pairwise
from operator import add
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workers.flat import float32, int32

# "stop" is an end token or a stop string, and "length" the token limit.
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Node:
    """A run of tokens in a group's tree. It follows `parent`, or with None the prompt.

    A plain node is context that the policy reads but did not generate, such as a tool's output.
    """

    token_ids: Sequence[int]
    parent: "Node | None" = None
    # It has no parent and follows nothing, as when an agent rewrites even the prompt.
    is_root: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "token_ids", int32(self.token_ids))


@dataclass(frozen=True, kw_only=True)
class Turn(Node):
    """A node that the policy generated."""

    # The rollout engine's, after temperature. vLLM's are also after min-p, top-k and top-p.
    logprobs: Sequence[float]
    # The step whose weights generated the first token.
    policy_version: int

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "logprobs", float32(self.logprobs))


@dataclass(frozen=True)
class Response:
    """One episode: the turns that the policy generated for a prompt, which are scored together."""

    turns: Sequence[Turn]
    # None for a partial response, which a later rollout continues.
    finish_reason: FinishReason | None

    @classmethod
    def of(
        cls,
        token_ids: Sequence[int],
        logprobs: Sequence[float] | None = None,
        finish_reason: FinishReason | None = "stop",
        policy_version: int = 0,
    ) -> "Response":
        """Build a single-turn response. Text that no engine generated has log-probs of zero."""
        logprobs = [0.0] * len(token_ids) if logprobs is None else logprobs
        return cls([Turn(token_ids, logprobs=logprobs, policy_version=policy_version)], finish_reason)

    @property
    def token_ids(self) -> Sequence[int]:
        """The generated tokens of all turns, without the context between them."""
        turns = self.turns
        return turns[0].token_ids if len(turns) == 1 else reduce(add, [turn.token_ids for turn in turns])

    @property
    def logprobs(self) -> Sequence[float]:
        turns = self.turns
        return turns[0].logprobs if len(turns) == 1 else reduce(add, [turn.logprobs for turn in turns])

    @property
    def policy_version(self) -> int:
        return self.turns[0].policy_version

    @property
    def is_one_turn(self) -> bool:
        """Whether it is a plain reply, which directly follows the prompt."""
        return len(self.turns) == 1 and self.turns[0].parent is None

    @property
    def ended(self) -> bool:
        """Whether the policy stopped by itself, and was neither truncated nor aborted."""
        return self.finish_reason == "stop"


class ImageEncoding(NamedTuple):
    """A vision tower's output for one image."""

    # [1 + the layers that get additions, the image's tokens, hidden]
    features: Tensor
    # [1, 3]: frames, rows and columns of patches, for a model that places them on a grid.
    grid: Tensor | None


@dataclass(frozen=True)
class Image:
    # The content of its file.
    data: bytes = field(repr=False)
    # The prompt's tokens that stand for it.
    span: range
    # Set once a step, if the vision tower is frozen.
    encoded: ImageEncoding | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Group:
    """A prefix tree whose root is the prompt. A forward pass computes that once for all responses."""

    prompt_ids: list[int]
    responses: list[Response]
    images: Sequence[Image] = ()


@dataclass(frozen=True)
class Batch:
    """Groups, and what a step knows about their generated tokens.

    Every tensor has a row a token: the responses' `token_ids` end to end, group after group. A step fills the
    optional fields as its algorithm needs them, and sends the workers those that a call reads.
    """

    groups: Sequence[Group]
    # False for a token that the loss ignores.
    loss_mask: Tensor
    rollout_logprobs: Tensor | None = None
    # The actor's, before this step's updates. With None, a loss takes the current log-probs for the old.
    old_logprobs: Tensor | None = None
    old_entropy: Tensor | None = None
    # The sum of their squared probabilities over the vocabulary.
    sum_pi_squared: Tensor | None = None
    ref_logprobs: Tensor | None = None
    # The critic's, before this step's updates.
    values: Tensor | None = None
    # A response's score lies on its last token. In float64; the others are float32.
    rewards: Tensor | None = None
    advantages: Tensor | None = None
    returns: Tensor | None = None
    # True for the tokens that a loss singles out.
    chosen: Tensor | None = None
    # A teacher fills one of three kinds. Its log-probs of the sampled tokens:
    teacher_logprobs: Tensor | None = None
    # [tokens, k]: its likeliest tokens, and their log-probs.
    teacher_top_ids: Tensor | None = None
    teacher_top_logprobs: Tensor | None = None
    # [tokens, the widest teacher's hidden size]: its head's input, in its precision. With several teachers,
    # also [tokens]: which one it is.
    teacher_hidden: Tensor | None = None
    teacher_index: Tensor | None = None
    # The actor's current side of the last two kinds, which a worker fills for the loss. Either
    # [tokens, k + 1], its log-probs of the teacher's likeliest and then of its own k-th likeliest, or
    # [tokens, 1], the exact KL.
    compared: Tensor | None = None

    @classmethod
    def of(cls, groups: Sequence[Group]) -> "Batch":
        logprobs = [response.logprobs for group in groups for response in group.responses]
        rollout_logprobs = torch.from_numpy(np.concatenate([np.zeros(0, np.float32), *logprobs]))
        return cls(groups, torch.ones(len(rollout_logprobs), dtype=torch.bool), rollout_logprobs)

    @cached_property
    def lengths(self) -> list[int]:
        """Each response's number of tokens."""
        return [len(response.token_ids) for group in self.groups for response in group.responses]

    @cached_property
    def lengths_in_loss(self) -> list[int]:
        """Each response's number of tokens within the loss mask."""
        if self._masks_nothing:
            return self.lengths
        # numpy counts booleans many times faster than torch.
        mask = self.loss_mask.cpu().numpy()
        return [int(np.count_nonzero(mask[span.start : span.stop])) for span in self._tokens]

    @cached_property
    def rows(self) -> list[range]:
        """For each group, the indices of its responses among all of the batch's."""
        return _ranges(len(group.responses) for group in self.groups)

    def rows_of(self, groups: Iterable[int]) -> list[int]:
        return [row for group in groups for row in self.rows[group]]

    def tokens_of(self, rows: Iterable[int]) -> list[slice]:
        """Return where those responses' tokens lie in the tensors. Neighbours form one run."""
        runs: list[slice] = []
        for span in map(self._tokens.__getitem__, rows):
            start = runs.pop().start if runs and runs[-1].stop == span.start else span.start
            runs.append(slice(start, span.stop))
        return runs

    def select(self, rows: Sequence[int]) -> "Batch":
        """Return those responses, in that order, each under its prompt."""
        groups = []
        for index, run in groupby(rows, key=self._group_of_row.__getitem__):
            group, first = self.groups[index], self.rows[index].start
            groups.append(replace(group, responses=[group.responses[row - first] for row in run]))
        runs = self.tokens_of(rows) or [slice(0, 0)]
        return replace(self, groups=groups, **self._map(lambda tensor: torch.cat([tensor[r] for r in runs])))

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields that are filled, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def teacher_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors().items() if name.startswith("teacher_")}

    @property
    def needs_comparison(self) -> bool:
        """Whether a loss will read `compared`."""
        return self.teacher_top_ids is not None or self.teacher_hidden is not None

    def with_tensors(self, tensors: Mapping[str, Any]) -> "Batch":
        return replace(self, **tensors)

    def fill(self, whole: dict[str, Tensor], rows: Sequence[int], part: Mapping[str, Tensor]) -> None:
        """Copy tensors for those responses into `whole`, which has them for all, by name and on the CPU."""
        runs = self.tokens_of(rows)
        for name, values in part.items():
            if name not in whole:
                whole[name] = torch.zeros(len(self.loss_mask), *values.shape[1:], dtype=values.dtype)
            for run, piece in zip(runs, values.cpu().split([r.stop - r.start for r in runs]), strict=True):
                whole[name][run] = piece

    def to(self, device: torch.device) -> "Batch":
        return replace(self, **self._map(lambda tensor: tensor.to(device, non_blocking=True)))

    def pad(self, values: Tensor) -> Tensor:
        """[tokens] -> [responses, longest response], with zeros on the right."""
        return pad_sequence(list(values.split(self.lengths)), batch_first=True)

    def masked(self, values: Tensor) -> Tensor:
        """[tokens] -> [tokens], zero outside the loss mask. For the driver: on a GPU, this would wait."""
        return values if self._masks_nothing else torch.where(self.loss_mask, values, 0)

    def in_loss(self, values: Tensor) -> Tensor:
        """[tokens] -> [tokens within the loss mask]"""
        return values if self._masks_nothing else values[self.loss_mask]

    def sum_by_response(self, values: Tensor) -> Tensor:
        """[tokens] -> [responses]"""
        return torch.stack([part.sum() for part in values.split(self.lengths)])

    def mean_by_response(self, values: Tensor) -> Tensor:
        """[tokens] -> [responses]: the mean over the loss mask, or 0 for a response without any."""
        sums = self.sum_by_response(torch.where(self.loss_mask, values, 0))
        return sums / self.sum_by_response(self.loss_mask).clamp_min(1)

    def to_tokens(self, values: Tensor) -> Tensor:
        """[responses] or [responses, longest response] -> [tokens]"""
        rows = zip(values, self.lengths, strict=True)
        return torch.cat([row[:length] if row.ndim else row.expand(length) for row, length in rows])

    @cached_property
    def _masks_nothing(self) -> bool:
        return bool(self.loss_mask.cpu().numpy().all())

    @cached_property
    def _tokens(self) -> list[range]:
        return _ranges(self.lengths)

    @cached_property
    def _group_of_row(self) -> list[int]:
        return [group for group, rows in enumerate(self.rows) for _ in rows]

    def _map(self, function: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        return {name: function(tensor) for name, tensor in self.tensors().items()}


class TokenOutputs(NamedTuple):
    """A model's outputs for a batch's tokens. Both are [tokens], in float32."""

    # A critic puts its values here, and has an entropy of zero.
    logprobs: Tensor
    entropy: Tensor

    @property
    def values(self) -> Tensor:
        return self.logprobs

    @classmethod
    def zeros(cls, tokens: int) -> "TokenOutputs":
        return cls(torch.zeros(tokens), torch.zeros(tokens))

    def put(self, tokens: Sequence[slice], outputs: "TokenOutputs") -> None:
        """Copy the outputs for a part of the batch to those tokens' places."""
        sizes = [run.stop - run.start for run in tokens]
        for whole, part in zip(self, outputs, strict=True):
            for run, values in zip(tokens, part.to(whole).split(sizes), strict=True):
                whole[run] = values


def _ranges(sizes: Iterable[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]
