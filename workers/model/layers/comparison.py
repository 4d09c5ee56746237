"""Compare the policy's distribution with a teacher's, a chunk of tokens at a time.

For the exact KL, a batch carries the teacher's last hidden states, and both output heads run here. So
neither model's full logits ever exist, and the teacher's layers can run earlier and on other devices.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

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


def _kl(output: Tensor, scaling: _Scaling, teacher: Tensor, teachers: _Scaling, is_reverse: bool) -> Tensor:
    """[rows, 1]. Both distributions are over the teacher's columns, since any further ones are padding."""
    of_policy = _logprobs(scaling.logits(output[:, : teacher.shape[1]]))
    of_teacher = teachers.logits(teacher).log_softmax(-1)
    first, second = (of_policy, of_teacher) if is_reverse else (of_teacher, of_policy)
    return (first.exp() * (first - second)).sum(-1, keepdim=True)


def _into_kl_gradient(
    output: Tensor, by_kl: Tensor, scaling: _Scaling, teacher: Tensor, teachers: _Scaling, is_reverse: bool
) -> None:
    shared = teacher.shape[1]
    logits, of_teacher = scaling.logits(output[:, :shared]), teachers.logits(teacher)
    if is_reverse:
        # d KL / d logit = q * (log q - log p - KL), for the policy q and the teacher p.
        logprobs = logits.log_softmax(-1)
        probabilities = logprobs.exp()
        parts = logprobs.sub_(of_teacher.log_softmax(-1)).mul_(probabilities)
        grad = parts.sub_(probabilities.mul_(parts.sum(-1, keepdim=True)))
    else:
        grad = logits.softmax(-1).sub_(of_teacher.softmax(-1))
    output[:, :shared] = scaling.backward(logits, grad.mul_(by_kl))
    output[:, shared:] = 0


def _top(output: Tensor, scaling: _Scaling, ids: Tensor) -> Tensor:
    """[rows, k + 1]: the log-probs of the k `ids`, and then that of the policy's own k-th likeliest token."""
    logprobs = _logprobs(scaling.logits(output))
    kth = logprobs.detach().topk(ids.shape[1], sorted=False).values.amin(-1, keepdim=True)
    return torch.cat([logprobs.gather(-1, ids), kth], dim=-1)


def _into_top_gradient(output: Tensor, by_values: Tensor, scaling: _Scaling, ids: Tensor) -> None:
    logits, by_logprobs = scaling.logits(output), by_values[:, :-1]
    grad = logits.softmax(-1).mul_(-by_logprobs.sum(-1, keepdim=True)).scatter_add_(-1, ids, by_logprobs)
    output.copy_(scaling.backward(logits, grad))


def _logprobs(logits: Tensor) -> Tensor:
    # A model may rule a token out with -inf, which would make its share of a sum NaN.
    return logits.log_softmax(-1).clamp_min(-1e30)


@dataclass(frozen=True)
class Comparison:
    """How some tokens are compared. Both functions take the policy's head's output for a chunk of them."""

    # Returns [rows, columns].
    values: Callable[..., Tensor]
    # Overwrites the output with its gradient.
    into_gradient: Callable[..., None]
    columns: int
    # Returns their further arguments for a chunk.
    teachers_side: Callable[[slice], tuple[Any, ...]]
    # The lengths of the runs of tokens that have one teacher's head. No chunk crosses them.
    runs: Sequence[int]

    def chunks(self, size: int) -> Iterator[slice]:
        for start, count in zip(accumulate(self.runs, initial=0), self.runs, strict=False):
            yield from (slice(start + rows.start, start + rows.stop) for rows in chunks(count, size))


def comparison_for(
    batch: Batch, places: Sequence[int], exact_kl: ExactKl | None, device: torch.device
) -> Comparison:
    """Put the teacher's side of those tokens on the device. The batch is on the host."""
    if batch.teacher_top_ids is not None:
        ids = batch.teacher_top_ids[list(places)].to(device, non_blocking=True).long()
        return Comparison(_top, _into_top_gradient, ids.shape[1] + 1, lambda rows: (ids[rows],), [len(ids)])
    assert exact_kl and batch.teacher_hidden is not None
    hidden, index = batch.teacher_hidden[list(places)].to(device, non_blocking=True), batch.teacher_index
    teachers = [0] * len(places) if index is None else index[list(places)].tolist()

    def teachers_side(rows: slice) -> tuple[Tensor, _Scaling, bool]:
        weight, transform = exact_kl.heads[teachers[rows.start]]
        output = linear(hidden[rows, : weight.shape[1]].contiguous(), weight)
        return output, _Scaling(transform), exact_kl.is_reverse

    runs = [len(list(run)) for _, run in groupby(teachers)]
    return Comparison(_kl, _into_kl_gradient, 1, teachers_side, runs)


class _ChunkedComparison(torch.autograd.Function):
    """The backward pass computes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, comparison: Comparison, scaling: _Scaling, chunk_size: int
    ) -> Tensor:
        values = hidden.new_empty(len(hidden), comparison.columns, dtype=torch.float32)
        for rows in comparison.chunks(chunk_size):
            output, of_teacher = linear(hidden[rows], weight), comparison.teachers_side(rows)
            values[rows] = torch.cat(by_rows(comparison.values, output, scaling, *of_teacher))
            del output, of_teacher
        ctx.save_for_backward(hidden, weight)
        ctx.comparison, ctx.scaling, ctx.chunk_size = comparison, scaling, chunk_size
        return values

    @staticmethod
    def backward(ctx: Any, by_values: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight), comparison = ctx.saved_tensors, ctx.comparison
        gradients = HeadGradients(hidden, weight, trains_weight=ctx.needs_input_grad[1])
        for rows in comparison.chunks(ctx.chunk_size):
            output = linear(hidden[rows], weight)
            by_rows(
                comparison.into_gradient,
                output,
                by_values[rows],
                ctx.scaling,
                *comparison.teachers_side(rows),
            )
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
    parts = comparison.chunks(len(logits))
    return torch.cat([comparison.values(logits[r], unscaled, *comparison.teachers_side(r)) for r in parts])
