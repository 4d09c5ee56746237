"""Log-probs and entropy from hidden states, a chunk of tokens at a time, so the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from workers.model.families import LogitTransform
from workers.model.layers.compiling import as_one_kernel
from workers.native import logits as native
from workers.native.gradients import gradient_in_place
from workers.native.library import serves
from workers.native.matmul import add_matmul, linear, matmul
from workers.settings import HeadSettings

# A CPU takes so many logits through all their steps at a time, so that they stay in its cache.
_CPU_TILE = 2**18


def finish_logits(output: Tensor, transform: LogitTransform, temperature: float = 1.0) -> Tensor:
    """The head's output as float32 logits at a temperature."""
    logits, factor = output.float(), transform.scale / temperature
    if transform.softcap is not None:
        logits = (logits * (transform.scale / transform.softcap)).tanh()
        factor = transform.softcap / temperature
    return logits if factor == 1 else logits * factor


def score_logits(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """[tokens, vocabulary], [tokens] -> each target's log-prob and each row's entropy, through autograd."""
    # A model may rule a token out with -inf, which would make its share of the entropy NaN.
    logprobs = logits.log_softmax(-1).clamp_min(torch.finfo(logits.dtype).min)
    return logprobs.gather(-1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


def _scores(output: Tensor, targets: Tensor, transform: LogitTransform, temperature: float) -> Tensor:
    """[rows, 2]: the target's log-prob and the entropy."""
    logprobs = finish_logits(output, transform, temperature).log_softmax(-1)
    entropy = -logprobs.exp().mul_(logprobs).sum(-1, keepdim=True)
    return torch.cat([logprobs.gather(-1, targets[:, None]), entropy], dim=-1)


def collision_scores(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """As `score_logits`, with the collision entropy."""
    logprobs = logits.log_softmax(-1)
    return logprobs.gather(-1, targets[:, None])[:, 0], -(2 * logprobs).logsumexp(-1)


def _collision_scores(
    output: Tensor, targets: Tensor, transform: LogitTransform, temperature: float
) -> Tensor:
    return torch.stack(collision_scores(finish_logits(output, transform, temperature), targets), dim=-1)


def _into_gradient(
    output: Tensor,
    targets: Tensor,
    entropy: Tensor,
    by_chosen: Tensor,
    by_entropy: Tensor | None,
    transform: LogitTransform,
    temperature: float,
) -> None:
    """Overwrite the head's output with its gradient."""
    logits = finish_logits(output, transform, temperature)
    # d logprob / d logit = one-hot - p, and d entropy / d logit = -p * (log p + entropy).
    if by_entropy is None:
        grad = logits.softmax(-1).mul_(-by_chosen)
    else:
        logprobs = logits.log_softmax(-1)
        grad = logprobs.exp().mul_((logprobs + entropy).mul_(-by_entropy).sub_(by_chosen))
    if torch.compiler.is_compiling():
        # A scatter would end the kernel.
        grad += (torch.arange(grad.shape[1], device=grad.device) == targets[:, None]) * by_chosen
    else:
        grad.scatter_add_(-1, targets[:, None], by_chosen)
    if transform.softcap is not None:
        grad.mul_(1 - (logits * (temperature / transform.softcap)).square())
    output.copy_(grad)


def _is_fused(output: Tensor) -> bool:
    return output.is_cuda


def by_rows(function: Callable[..., Any], output: Tensor, *arguments: Any) -> list[Any]:
    """Call `function` on blocks of rows. Each tensor among the arguments has a row for each of `output`."""
    if _is_fused(output):
        return [as_one_kernel(function)(output, *arguments)]
    size = max(torch.get_num_threads(), _CPU_TILE // output.shape[1])
    return [
        function(output[rows], *(value[rows] if isinstance(value, Tensor) else value for value in arguments))
        for rows in (slice(start, start + size) for start in range(0, len(output), size))
    ]


def _has_native_kernel(output: Tensor, transform: LogitTransform) -> bool:
    return not _is_fused(output) and transform.softcap is None and transform.scale > 0 and serves(output)


class HeadGradients:
    """Sums the gradients of the head's input and weight, from those of its output for chunks of rows."""

    def __init__(self, hidden: Tensor, weight: Tensor, *, trains_weight: bool) -> None:
        self._hidden, self._weight, self._trains_weight = hidden, weight, trains_weight
        self._by_hidden = torch.empty_like(hidden)
        self._by_weight = gradient_in_place(weight) if trains_weight else None
        self._is_in_place = self._by_weight is not None

    def add(self, rows: slice, by_output: Tensor) -> None:
        self._by_hidden[rows] = matmul(by_output, self._weight)
        if self._by_weight is not None:
            self._by_weight = add_matmul(self._by_weight.float(), by_output.T, self._hidden[rows])
        elif self._trains_weight:
            self._by_weight = matmul(by_output.T, self._hidden[rows])

    def results(self) -> tuple[Tensor, Tensor | None]:
        """For autograd, which gets no gradient that was added in place."""
        if self._is_in_place or not self._trains_weight:
            return self._by_hidden, None
        if self._by_weight is None:
            # FSDP sums the gradients that exist, so a rank without targets must have this one too.
            return self._by_hidden, torch.zeros_like(self._weight)
        return self._by_hidden, self._by_weight.to(self._weight.dtype)


class _ChunkedHead(torch.autograd.Function):
    """The backward pass computes each chunk's logits again, but for the last, which it starts from."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        transform: LogitTransform,
        settings: HeadSettings,
    ) -> tuple[Tensor, Tensor]:
        scores, output = [hidden.new_empty(0, 2, dtype=torch.float32)], None
        for rows in chunks(len(hidden), settings.chunk_size):
            del output
            output = linear(hidden[rows], weight)
            if settings.collision_entropy:
                scores += by_rows(_collision_scores, output, targets[rows], transform, settings.temperature)
            elif _has_native_kernel(output, transform):
                scores.append(native.scores(output, targets[rows], transform.scale / settings.temperature))
            else:
                scores += by_rows(_scores, output, targets[rows], transform, settings.temperature)
        chosen, entropy = (column.clone() for column in torch.cat(scores).T)
        ctx.save_for_backward(hidden, weight, targets, entropy, output)
        ctx.transform, ctx.settings = transform, settings
        ctx.set_materialize_grads(False)
        return chosen, entropy

    @staticmethod
    def backward(
        ctx: Any, grad_chosen: Tensor | None, grad_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, entropy, output = ctx.saved_tensors
        transform, temperature = ctx.transform, ctx.settings.temperature
        # The logits are linear in the head's output but for the cap, so the factor goes in once, here.
        factor = transform.scale / temperature
        by_chosen = torch.zeros_like(entropy) if grad_chosen is None else grad_chosen * factor
        by_entropy = None if grad_entropy is None else grad_entropy * factor
        gradients = HeadGradients(hidden, weight, trains_weight=ctx.needs_input_grad[1])
        for rows in reversed(chunks(len(hidden), ctx.settings.chunk_size)):
            if output is None:
                output = linear(hidden[rows], weight)
            if _has_native_kernel(output, transform):
                of_entropy = None if by_entropy is None else by_entropy[rows]
                native.into_gradient(output, targets[rows], factor, by_chosen[rows], of_entropy)
            else:
                columns = (c if c is None else c[rows, None] for c in (entropy, by_chosen, by_entropy))
                by_rows(_into_gradient, output, targets[rows], *columns, transform, temperature)
            gradients.add(rows, output)
            output = None
        return *gradients.results(), None, None, None


def chunks(rows: int, size: int) -> list[slice]:
    """Only the first chunk may be short, so that the backward pass starts from a full one."""
    return [slice(max(0, end - size), end) for end in reversed(range(rows, 0, -size))]


def absorb_bias(hidden: Tensor, head: nn.Linear) -> tuple[Tensor, Tensor]:
    """Return an input and a weight whose product includes the bias. Eight columns keep the rows aligned."""
    weight = torch.cat([head.weight, pad(head.bias[:, None], (0, 7))], dim=1)
    return pad(hidden, (0, 8), value=1.0), weight


def score_hidden(
    hidden: Tensor, weight: Tensor, targets: Tensor, transform: LogitTransform, settings: HeadSettings
) -> tuple[Tensor, Tensor]:
    """[tokens, hidden], [vocabulary, hidden], [tokens] -> the same as `score_logits`."""
    return _ChunkedHead.apply(hidden, weight, targets, transform, settings)
