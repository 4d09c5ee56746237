"""What passes between the loop and the workers. Token ids are never padded and never encoded again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Response:
    token_ids: list[int]
    # The sampler's log-prob of each token, after temperature. vLLM's is also after min-p, top-k and top-p.
    logprobs: list[float]
    # False where the policy did not write the token.
    loss_mask: list[bool]
    # Whether an end token or a stop string ended it, as opposed to the length limit or the end of a rollout.
    ended: bool
    # Of the weights that wrote its first token.
    policy_version: int

    def followed_by(self, rest: "Response") -> "Response":
        if not self.token_ids:
            return rest
        return Response(
            self.token_ids + rest.token_ids,
            self.logprobs + rest.logprobs,
            self.loss_mask + rest.loss_mask,
            rest.ended,
            self.policy_version,
        )


class ImageEncoding(NamedTuple):
    """What a vision tower made of an image."""

    # [1 + the layers that get additions, the image's tokens, hidden]
    features: Tensor
    # [1, 3]: frames, rows and columns of patches, for a model that places them on a grid.
    grid: Tensor | None


@dataclass(frozen=True)
class Image:
    # The content of its file.
    data: bytes = field(repr=False)
    # The prompt's tokens that the processor put in place of its one placeholder.
    span: range
    # Set once a step, where the tower is frozen.
    encoded: ImageEncoding | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Group:
    """One prompt and its responses."""

    prompt_ids: list[int]
    responses: list[Response]
    images: Sequence[Image] = ()


class TokenScores(NamedTuple):
    """A model's view of one response. Each tensor is [tokens], float32, on the CPU."""

    logprobs: Tensor
    entropy: Tensor


@dataclass(frozen=True)
class TrainingGroup:
    """A group with what the loss needs: one [tokens] tensor a response in each list."""

    group: Group
    advantages: list[Tensor]
    # None while the weights are still those that sampled the group: the current log-probs then serve.
    old_logprobs: list[Tensor] | None
    ref_logprobs: list[Tensor] | None
    # False where the loss is known to give a zero gradient, so that the backward pass can be left out.
    needs_gradient: bool = True


@dataclass(frozen=True)
class LossInputs:
    """One micro-batch. Each tensor is [responses, tokens]; values outside the mask mean nothing."""

    logprobs: Tensor
    entropy: Tensor
    old_logprobs: Tensor
    ref_logprobs: Tensor | None
    advantages: Tensor
    mask: Tensor
    sampler_logprobs: Tensor | None = None


@dataclass(frozen=True)
class ValueGroup:
    """A group with what the critic's loss needs: one [tokens] tensor a response in each list."""

    group: Group
    old_values: list[Tensor]
    returns: list[Tensor]
    needs_gradient: bool = True


@dataclass(frozen=True)
class ValueInputs:
    """As `LossInputs`, for the critic."""

    values: Tensor
    old_values: Tensor
    returns: Tensor
    mask: Tensor


# Gives a micro-batch's share of the loss and of each metric. Shares are added, never averaged.
Loss = Callable[[LossInputs], tuple[Tensor, dict[str, Tensor]]]
ValueLoss = Callable[[ValueInputs], tuple[Tensor, dict[str, Tensor]]]
