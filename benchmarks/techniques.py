"""Each technique, and how to turn it off from outside the product."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.support.measuring import NotReached, replaced
from benchmarks.support.rig import PHASES
from workers.model.attention import PackedAttention
from workers.model.layers.head import score_logits
from workers.settings import HeadSettings
from workers.model.policy import Policy
from workers.native.library import Kernels
from workers.packing import Pack
from workers.records import Group
from workers.requests import SamplingParams

Off = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Technique:
    label: str
    # Which summary row it belongs to.
    kind: Literal["sharing", "kernel", "other"]
    # Those of `PHASES` that it touches.
    phases: Sequence[str]
    off: Off
    # Whether it acts while the model loads. It is then turned off in a process of its own.
    at_load: bool = False


def _apart(_: object, groups: list[Group]) -> list[Group]:
    return [Group(group.prompt_ids, [response]) for group in groups for response in group.responses]


def _full_logits(policy: Policy, pack: Pack, head: HeadSettings) -> tuple[Tensor, Tensor]:
    hidden = policy.hidden_states(policy.feed(pack), PackedAttention(pack.segments, policy.device))
    logits = policy.model.get_output_embeddings()(hidden)[pack.predictors]
    return score_logits(logits.float() / head.temperature, torch.tensor(pack.targets))


def _multinomial(logits: Tensor, uniforms: Tensor, sampling: SamplingParams) -> tuple[Tensor, Tensor]:
    logprobs = logits.log_softmax(-1)
    tokens = torch.multinomial(logprobs.exp(), 1)
    return tokens[:, 0], logprobs.gather(-1, tokens)[:, 0]


def _unfused_adamw() -> AbstractContextManager[None]:
    step = torch.optim.AdamW.step

    def unfused(adamw: Any) -> None:
        with ExitStack() as stack:
            for group in adamw.param_groups:
                stack.enter_context(patch.dict(group, fused=False))
            step(adamw)

    return replaced("torch.optim.AdamW.step", unfused)


@contextmanager
def _masked_attention() -> Iterator[None]:
    with (
        replaced("workers.model.attention.has_native_kernel", lambda *_: False),
        replaced("workers.model.layers.attention_kernels.has_merging_kernel", lambda *_: False),
    ):
        yield


@contextmanager
def _torchs_products() -> Iterator[None]:
    with (
        replaced("workers.native.matmul.mkl_is_slow", lambda: False),
        replaced("workers.native.matmul._has_own_kernels", lambda *_: False),
    ):
        yield


@contextmanager
def _gradients_by_autograd() -> Iterator[None]:
    with (
        replaced("workers.model.layers.head.gradient_in_place", lambda _: None),
        replaced("workers.native.matmul.gradient_in_place", lambda _: None),
        replaced("workers.native.gradients.gradient_in_place", lambda _: None),
    ):
        yield


_MODEL = ("gen", "ref", "passes")

# fmt: off
TECHNIQUES = {
    "share-passes": Technique(
        "Shared prompt in the passes", "sharing", ("ref", "passes"),
        lambda: replaced("benchmarks.support.rig.Rig.for_passes", _apart),
    ),
    "share-sampler": Technique(
        "Shared prompt in the sampler", "sharing", ("gen",),
        lambda: replaced("benchmarks.support.rig.Rig.for_sampler", _apart),
    ),
    "old-pass": Technique(
        "No pass for old log-probs", "other", ("old",),
        lambda: replaced("benchmarks.support.rig.Rig.needs_old_pass", lambda _: True),
    ),
    "head": Technique(
        "Head on responses, in chunks", "kernel", ("ref", "passes"),
        lambda: replaced("workers.model.policy.Policy.forward", _full_logits),
    ),
    "products": Technique("Products other than torch's", "kernel", _MODEL, _torchs_products),
    "step": Technique(
        "The decode step as one call", "kernel", ("gen",),
        lambda: replaced("workers.rollout.torch_engine.decoder.has_native_step", lambda _: False),
    ),
    "packed": Technique(
        "Joined, packed weights for oneDNN", "kernel", ("gen",),
        lambda: replaced("workers.rollout.torch_engine.engine.prepared_for_decoding",
            lambda *_: nullcontext()),
    ),
    "adamw": Technique("Fused AdamW", "kernel", ("adamw",), _unfused_adamw),
    "sampling": Technique(
        "Sampling by the inverse CDF", "kernel", ("gen",),
        lambda: replaced("workers.rollout.torch_engine.decoder.choose_tokens", _multinomial),
    ),
    "attention": Technique("Attention without a mask", "kernel", _MODEL, _masked_attention),
    "in-place": Technique("Gradients added in place", "kernel", ("passes",), _gradients_by_autograd),
    "native": Technique(
        "All of Cohort's C++ kernels", "other", _MODEL,
        lambda: replaced("workers.native.library.kernels", lambda: Kernels(None)),
    ),
    "fused": Technique(
        "Fused norm, MLP and rotation", "kernel", _MODEL,
        lambda: replaced("workers.model.policy.use_fused_layers", lambda _: None), at_load=True,
    ),
    "malloc": Technique(
        "glibc keeps freed memory", "kernel", PHASES,
        lambda: replaced("workers.placement.worker.reuse_freed_memory", lambda: None), at_load=True,
    ),
}
# fmt: on


def _all_of(kind: Literal["sharing", "kernel"], label: str) -> Technique:
    members = [own for own in TECHNIQUES.values() if own.kind == kind]

    @contextmanager
    def off() -> Iterator[None]:
        # One patch may well cut off the way to another. Each is checked in its own row.
        with ExitStack() as stack:
            for own in members:
                stack.enter_context(suppress(NotReached))
                stack.enter_context(own.off())
            yield

    phases = [phase for phase in PHASES if any(phase in own.phases for own in members)]
    return Technique(label, "other", phases, off, any(own.at_load for own in members))


ROWS = TECHNIQUES | {
    "sharing": _all_of("sharing", "All sharing, with kernels on"),
    "kernels": _all_of("kernel", "All kernels, with sharing on"),
    "noise": Technique("Nothing, which shows the noise", "other", PHASES, nullcontext),
}
