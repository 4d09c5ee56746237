"""Each technique, and how to turn it off from outside the trainer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.support.batches import without_sharing
from benchmarks.support.measuring import NotReached, replaced
from benchmarks.support.rig import PHASES
from workers.model.layers.head import score_logits
from workers.model.policy import Policy
from workers.native.library import Kernels
from workers.packing import Pack
from workers.records import Batch, TokenOutputs
from workers.requests import SamplingParams
from workers.settings import HeadSettings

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


def _unshared(_: object, batch: Batch) -> Batch:
    return without_sharing(batch)


def _full_logits(policy: Policy, pack: Pack, head: HeadSettings) -> TokenOutputs:
    hidden = policy.hidden_states(policy.feed(pack), policy.mixers(pack))
    logits = policy.model.get_output_embeddings()(hidden)[pack.predictors]
    return TokenOutputs(*score_logits(logits.float() / head.temperature, torch.tensor(pack.targets)))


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
        replaced("workers.model.attention.serves", lambda *_: False),
        replaced("workers.model.layers.attention_kernels.has_merging_kernel", lambda *_: False),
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
        lambda: replaced("benchmarks.support.rig.Rig.for_passes", _unshared),
    ),
    "share-sampler": Technique(
        "Shared prompt in the rollout engine", "sharing", ("gen",),
        lambda: replaced("benchmarks.support.rig.Rig.for_engine", _unshared),
    ),
    "old-pass": Technique(
        "No pass for old log-probs", "other", ("old",),
        lambda: replaced("benchmarks.support.rig.Rig.needs_old_pass", lambda _: True),
    ),
    "head": Technique(
        "Head on responses, in chunks", "kernel", ("ref", "passes"),
        lambda: replaced("workers.model.policy.Policy.forward", _full_logits),
    ),
    "products": Technique(
        "Products other than torch's", "kernel", _MODEL,
        lambda: replaced("workers.native.matmul._has_kernels", lambda *_: False),
    ),
    "step": Technique(
        "The decode step as one call", "kernel", ("gen",),
        lambda: replaced("workers.rollout.torch_engine.decoder.has_native_step", lambda _: False),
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
        lambda: replaced("workers.model.policy.use_fused_layers", lambda *_: None), at_load=True,
    ),
    "malloc": Technique(
        "glibc keeps freed memory", "kernel", PHASES,
        lambda: replaced("workers.placement.worker.reuse_freed_memory", lambda: None), at_load=True,
    ),
}
# fmt: on


def _all_of(kind: Literal["sharing", "kernel"], label: str) -> Technique:
    members = [member for member in TECHNIQUES.values() if member.kind == kind]

    @contextmanager
    def off() -> Iterator[None]:
        # One patch may well cut off the way to another. Each is checked in its own row.
        with ExitStack() as stack:
            for member in members:
                stack.enter_context(suppress(NotReached))
                stack.enter_context(member.off())
            yield

    phases = [phase for phase in PHASES if any(phase in member.phases for member in members)]
    return Technique(label, "other", phases, off, any(member.at_load for member in members))


ROWS = TECHNIQUES | {
    "sharing": _all_of("sharing", "All sharing, with kernels on"),
    "kernels": _all_of("kernel", "All kernels, with sharing on"),
    "noise": Technique("Nothing, which shows the noise", "other", PHASES, nullcontext),
}
