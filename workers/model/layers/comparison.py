"""Compare the policy's distribution with a teacher's, a chunk of tokens at a time.

For the exact KL, a batch carries the teacher's last hidden states, and both output heads run here. So
neither model's full logits ever exist, and the teacher's layers can run earlier and on other devices.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from workers.model.families import LogitTransform
from workers.model.layers.head import HeadGradients, by_rows, chunks, finish_logits
from workers.native.matmul import linear
from workers.records import Batch
from workers.settings import HeadSettings


class TeacherHead(NamedTuple):
    # [the tokens that both models have a row for, the teacher's hidden size]
    weight: Tensor
    transform: LogitTransform


@dataclass(frozen=True)
class ExactKl:
    """What a policy needs to compute the exact KL, besides a batch."""

    # In the order of `Batch.teacher_index`.
    heads: Sequence[TeacherHead]
    # KL(policy || teacher), as opposed to KL(teacher || policy).
    is_reverse: bool


class _Scaling(NamedTuple):
    """From a head's output to its logits."""

    transform: LogitTransform
    temperature: float = 1.0

    def logits(self, output: Tensor) -> Tensor:
        return finish_logits(output, self.transform, self.temperature)

    def backward(self, logits: Tensor, grad: Tensor) -> Tensor:
        """The gradient of the logits -> that of the head's output."""
        if self.transform.softcap is not None:
            grad = grad * (1 - (logits * (self.temperature / self.transform.softcap)).square())
        return grad * (self.transform.scale / self.temperature)


def _kl(
    output: Tensor, of_teacher: Tensor, scaling: _Scaling, teachers: _Scaling, is_reverse: bool
) -> Tensor:
    """[rows, 1]. Both distributions are over the teacher's columns, since any further ones are padding."""
    policy = _logprobs(scaling.logits(output[:, : of_teacher.shape[1]]))
    teacher = teachers.logits(of_teacher).log_softmax(-1)
    first, second = (policy, teacher) if is_reverse else (teacher, policy)
    return (first.exp() * (first - second)).sum(-1, keepdim=True)


def _into_kl_gradient(
    output: Tensor, of_teacher: Tensor, by_kl: Tensor, scaling: _Scaling, teachers: _Scaling, is_reverse: bool
) -> None:
    shared = of_teacher.shape[1]
    logits, teacher = scaling.logits(output[:, :shared]), teachers.logits(of_teacher)
    if is_reverse:
        # d KL / d logit = q * (log q - log p - KL), for the policy q and the teacher p.
        policy = logits.log_softmax(-1)
        probabilities = policy.exp()
        parts = policy.sub_(teacher.log_softmax(-1)).mul_(probabilities)
        grad = parts.sub_(probabilities.mul_(parts.sum(-1, keepdim=True)))
    else:
        grad = logits.softmax(-1).sub_(teacher.softmax(-1))
    output[:, :shared] = scaling.backward(logits, grad.mul_(by_kl))
    output[:, shared:] = 0


def _top(output: Tensor, ids: Tensor, scaling: _Scaling) -> Tensor:
    """[rows, k + 1]: the log-probs of the k `ids`, and then that of the policy's own k-th likeliest token."""
    logprobs = _logprobs(scaling.logits(output))
    kth = logprobs.detach().topk(ids.shape[1], sorted=False).values.amin(-1, keepdim=True)
    return torch.cat([logprobs.gather(-1, ids), kth], dim=-1)


def _into_top_gradient(output: Tensor, ids: Tensor, by_logprobs: Tensor, scaling: _Scaling) -> None:
    logits = scaling.logits(output)
    grad = logits.softmax(-1).mul_(-by_logprobs.sum(-1, keepdim=True)).scatter_add_(-1, ids, by_logprobs)
    output.copy_(scaling.backward(logits, grad))


def _logprobs(logits: Tensor) -> Tensor:
    # A model may rule a token out with -inf, which would make its share of a sum NaN.
    return logits.log_softmax(-1).clamp_min(-1e30)


class Comparison(Protocol):
    """The teacher's side of some tokens. `output` is the policy's head's, for those of them in `rows`."""

    columns: int

    def chunks(self, size: int) -> Iterator[slice]: ...

    def values(self, output: Tensor, rows: slice, scaling: _Scaling) -> Tensor:
        """[rows, columns]"""

    def into_gradient(self, output: Tensor, rows: slice, scaling: _Scaling, by_values: Tensor) -> None:
        """Overwrite `output` with its gradient."""


class _TopK:
    def __init__(self, ids: Tensor) -> None:
        self._ids, self.columns = ids.long(), ids.shape[1] + 1

    def chunks(self, size: int) -> Iterator[slice]:
        return iter(chunks(len(self._ids), size))

    def values(self, output: Tensor, rows: slice, scaling: _Scaling) -> Tensor:
        return torch.cat(by_rows(_top, output, self._ids[rows], scaling))

    def into_gradient(self, output: Tensor, rows: slice, scaling: _Scaling, by_values: Tensor) -> None:
        by_rows(_into_top_gradient, output, self._ids[rows], by_values[:, :-1], scaling)


class _WholeVocabulary:
    columns = 1

    def __init__(self, kl: ExactKl, hidden: Tensor, teachers: list[int]) -> None:
        self._kl, self._hidden, self._teachers = kl, hidden, teachers

    def chunks(self, size: int) -> Iterator[slice]:
        """A chunk has one teacher."""
        start = 0
        for count in (len(list(run)) for _, run in groupby(self._teachers)):
            yield from (slice(start + rows.start, start + rows.stop) for rows in chunks(count, size))
            start += count

    def values(self, output: Tensor, rows: slice, scaling: _Scaling) -> Tensor:
        of_teacher, teachers = self._teacher(rows)
        return torch.cat(by_rows(_kl, output, of_teacher, scaling, teachers, self._kl.is_reverse))

    def into_gradient(self, output: Tensor, rows: slice, scaling: _Scaling, by_values: Tensor) -> None:
        of_teacher, teachers = self._teacher(rows)
        by_rows(_into_kl_gradient, output, of_teacher, by_values, scaling, teachers, self._kl.is_reverse)

    def _teacher(self, rows: slice) -> tuple[Tensor, _Scaling]:
        weight, transform = self._kl.heads[self._teachers[rows.start]]
        return linear(self._hidden[rows, : weight.shape[1]].contiguous(), weight), _Scaling(transform)


def comparison_for(
    batch: Batch, places: Sequence[int], exact_kl: ExactKl | None, device: torch.device
) -> Comparison:
    """Put the teacher's side of those tokens on the device. The batch is on the host."""
    if batch.teacher_top_ids is not None:
        return _TopK(batch.teacher_top_ids[list(places)].to(device, non_blocking=True))
    assert exact_kl and batch.teacher_hidden is not None
    hidden = batch.teacher_hidden[list(places)].to(device, non_blocking=True)
    teachers = (
        [0] * len(places) if batch.teacher_index is None else batch.teacher_index[list(places)].tolist()
    )
    return _WholeVocabulary(exact_kl, hidden, teachers)


class _ChunkedComparison(torch.autograd.Function):
    """The backward pass computes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, comparison: Comparison, scaling: _Scaling, chunk_size: int
    ) -> Tensor:
        values = hidden.new_empty(len(hidden), comparison.columns, dtype=torch.float32)
        for rows in comparison.chunks(chunk_size):
            values[rows] = comparison.values(linear(hidden[rows], weight), rows, scaling)
        ctx.save_for_backward(hidden, weight)
        ctx.comparison, ctx.scaling, ctx.chunk_size = comparison, scaling, chunk_size
        return values

    @staticmethod
    def backward(ctx: Any, by_values: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        gradients = HeadGradients(hidden, weight, trains_weight=ctx.needs_input_grad[1])
        for rows in ctx.comparison.chunks(ctx.chunk_size):
            output = linear(hidden[rows], weight)
            ctx.comparison.into_gradient(output, rows, ctx.scaling, by_values[rows])
            gradients.add(rows, output)
            del output
        return *gradients.results(), None, None, None


def compare_hidden(
    hidden: Tensor, weight: Tensor, transform: LogitTransform, settings: HeadSettings, comparison: Comparison
) -> Tensor:
    """[tokens, hidden], [vocabulary, hidden] -> [tokens, columns], as `Batch.compared` describes."""
    scaling = _Scaling(transform, settings.temperature)
    return _ChunkedComparison.apply(hidden, weight, comparison, scaling, settings.chunk_size)


def compare_logits(logits: Tensor, comparison: Comparison) -> Tensor:
    """[tokens, vocabulary] -> the same as `compare_hidden`, through autograd."""
    unscaled = _Scaling(LogitTransform())
    return torch.cat([comparison.values(logits[r], r, unscaled) for r in comparison.chunks(len(logits))])
