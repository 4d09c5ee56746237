"""A causal language model that scores groups, with the prompt computed once where that is exact."""

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from workers.errors import WorkerError
from workers.model.attention import Attention, PackedAttention, install_attention
from workers.model.families import family_of, model_class, unpacked_reason_for
from workers.model.files.loading import load_config, load_model
from workers.model.files.mapping import load_mapped
from workers.model.layers.fused import use_fused_layers
from workers.model.layers.head import finish_logits, score_hidden, score_logits
from workers.model.layers.rotary_scaling import fix_frequencies
from workers.model.layers.sequence_parallel import SequenceSplit
from workers.model.vision import Feed, Vision, tower_of
from workers.native.gradients import add_embedding_gradient_in_place
from workers.native.matmul import use_fast_linear
from workers.packing import GroupShape, MicroBatch, Pack, TokenBudget, plan_micro_batches
from workers.ranks import Ranks
from workers.records import Batch, Group, Image, ImageEncoding, TokenOutputs
from workers.settings import HeadSettings, ImageSettings


class Policy(nn.Module):
    """The model stays in evaluation mode, also while it trains: dropout would make a ratio differ from 1."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model.eval()
        # Those that the weights are spread over, and where they then compute.
        self.ranks = Ranks()
        self.sharded_on: torch.device | None = None
        self.split: SequenceSplit | None = None
        self.vision: Vision | None = None
        fix_frequencies(model, 0)
        self.shares_prompt = unpacked_reason_for(model.config) is None
        if self.shares_prompt:
            text_config = model.config.get_text_config()
            self._logit_transform = family_of(text_config).logit_transform(text_config)
            install_attention(model)
            use_fast_linear(model)
            use_fused_layers(self.language_model, family_of(text_config).fused_layers)
            add_embedding_gradient_in_place(model.get_input_embeddings())

    @classmethod
    def load(
        cls, path: str, dtype: torch.dtype | Literal["auto"], device: torch.device, trust_remote_code: bool
    ) -> Self:
        """With "auto", the weights stay a mapping of their files, for `workers.training.sharding` to cut."""
        auto_class = model_class(load_config(path, trust_remote_code))
        return cls(cls._load_as(auto_class, path, dtype, device, trust_remote_code))

    @staticmethod
    def _load_as(
        auto_class: Any,
        path: str,
        dtype: torch.dtype | Literal["auto"],
        device: torch.device,
        trust_remote_code: bool,
        uses_head: bool = True,
    ) -> PreTrainedModel:
        if dtype == "auto" and (mapped := load_mapped(auto_class, path, trust_remote_code, uses_head)):
            return mapped
        config = load_config(path, trust_remote_code)
        # transformers' default kernel leaves out the cap on attention scores without saying so.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None
        return load_model(
            auto_class,
            path,
            dtype=dtype,
            device=device,
            trust_remote_code=trust_remote_code,
            attn_implementation="eager" if capped else None,
            uses_head=uses_head,
        )

    @property
    def device(self) -> torch.device:
        return self.sharded_on or self.model.device

    def read_images(self, settings: ImageSettings | None) -> Self:
        if settings:
            self.vision = Vision(self.model, settings)
        return self

    def for_sequences_of(self, longest: int | None) -> Self:
        """Some kinds of rotary positions depend on the most tokens that a run's sequences can have."""
        fix_frequencies(self.model, longest or 0)
        return self

    def with_weights(self, weights: Iterable[Tensor]) -> "Policy":
        """A frozen copy that uses the given tensors, one for each of `parameters()`, without copying them."""
        replacements = {
            id(own): nn.Parameter(weight.detach(), requires_grad=False)
            for own, weight in zip(self.parameters(), weights, strict=True)
        }
        return copy.deepcopy(self, memo=replacements)

    def blocks(self) -> list[nn.Module]:
        """The language model's layers, as units of checkpointing, sharding and compiling."""
        names, modules = self.model._no_split_modules or (), list(self.language_model.modules())
        return _layers(modules) or [m for m in modules if type(m).__name__.removeprefix("FSDP") in names]

    def enable_gradient_checkpointing(self) -> None:
        """transformers' own switch acts only in training mode, which also turns dropout on."""
        if not (blocks := self.blocks()):
            raise WorkerError(
                f"{type(self.model).__name__} names no layers to checkpoint. "
                "Set actor_rollout_ref.model.enable_gradient_checkpointing=false."
            )
        for block in blocks + _layers(m for part in tower_of(self.model) for m in part.modules()):
            block.forward = partial(_checkpointed, block.forward)

    def micro_batches(self, groups: dict[int, Group], budget: TokenBudget) -> list[MicroBatch]:
        """Plan this rank's passes over the groups, which are given by their index in a batch."""
        shapes = {index: GroupShape.of(group) for index, group in groups.items()}
        if self.split:
            budget = budget.over(self.split.group.size())
        batches = plan_micro_batches(shapes, budget if self.shares_prompt else TokenBudget(sequences=1))
        # Every pass gathers weights from all ranks, so a rank with less to do makes empty passes.
        return batches + [
            MicroBatch() for _ in range(self.ranks.most(len(batches), self.device) - len(batches))
        ]

    def input_tokens(self, batch: MicroBatch) -> int:
        """Those that pass through this rank's layers."""
        return len(self.split.stretch(batch.tokens)) if self.split else batch.tokens

    def forward(self, pack: Pack, head: HeadSettings) -> TokenOutputs:
        """Return the log-prob and entropy of each of the pack's targets."""
        if not self.shares_prompt:
            if len(pack.segments) > 2:
                raise WorkerError("A model that cannot share the prompt cannot train on rewritten history.")
            return TokenOutputs(*self._score_unpacked(pack, head))
        feed, attention = self.feed(pack), PackedAttention(pack.segments, self.device)
        if not (split := self.split):
            hidden = self.hidden_states(feed, attention).index_select(0, self._ints(pack.predictors))
            return TokenOutputs(*self._score(hidden, self._ints(pack.targets), head))
        shard = split.stretch(len(pack.token_ids))
        places = [place for place, predictor in enumerate(pack.predictors) if predictor in shard]
        feed = Feed(split.cut(feed.tokens), split.cut(feed.positions), list(map(split.cut, feed.additions)))
        hidden = self.hidden_states(feed, split.around(attention, len(pack.token_ids)))
        hidden = hidden.index_select(0, self._ints([pack.predictors[i] - shard.start for i in places]))
        scores = self._score(hidden, self._ints([pack.targets[i] for i in places]), head)
        return TokenOutputs(*(split.join(part, self._ints(places), len(pack.targets)) for part in scores))

    @torch.no_grad()
    def score(self, batch: Batch, budget: TokenBudget, head: HeadSettings) -> TokenOutputs:
        """Run all of a batch's micro-batches without gradients. The result is on the CPU."""
        outputs = TokenOutputs.zeros(len(batch.loss_mask))
        for micro_batch in self.micro_batches(dict(enumerate(batch.groups)), budget):
            part = self(Pack.of(batch.groups, micro_batch), head)
            if rows := micro_batch.rows_in(batch):
                outputs.put(batch.tokens_of(rows), part)
        self.release_gathered_weights()
        return outputs

    def release_gathered_weights(self) -> None:
        """Without a backward pass to follow, FSDP may keep whole weights in place of the shards."""
        for unit in self.modules() if self.sharded_on else ():
            if isinstance(unit, FSDPModule):
                unit.reshard()

    @torch.no_grad()
    def encode_images(self, images: Sequence[Image]) -> list[ImageEncoding]:
        """On the CPU."""
        assert self.vision is not None
        found = (self.vision.encode(image, self.device) for image in images)
        return [ImageEncoding(features.cpu(), grid) for features, grid in found]

    def feed(self, pack: Pack) -> Feed:
        token_ids = self._ints(pack.token_ids)
        if not self.vision:
            assert not pack.images
            return Feed(token_ids, self._ints(pack.positions))
        feed = self.vision.feed(pack, token_ids)
        if self.sharded_on and not pack.images and torch.is_grad_enabled():
            # FSDP sums the gradients that exist, so a rank without images must have the tower's too.
            weights = [weight for part in tower_of(self.model) for weight in part.parameters()]
            return replace(feed, tokens=feed.tokens + sum(weight[:0].sum() for weight in weights))
        return feed

    def hidden_states(self, feed: Feed, attention: Attention) -> Tensor:
        """[tokens, hidden]. Only for a model that shares the prompt."""
        tokens, positions = feed.tokens, feed.positions
        inputs: dict[str, Any] = {"input_ids" if tokens.ndim == 1 else "inputs_embeds": tokens[None]}
        if feed.additions:
            everywhere = tokens.new_ones(1, len(tokens), dtype=torch.bool)
            inputs |= {"deepstack_visual_embeds": feed.additions, "visual_pos_masks": everywhere}
        output = self.language_model(
            **inputs,
            position_ids=positions[None] if positions.ndim == 1 else positions.T[:, None],
            use_cache=False,
            cohort_attention=attention,
        )
        return output.last_hidden_state.squeeze(0)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocabulary] in float32, for sampling."""
        return finish_logits(self.model.get_output_embeddings()(hidden), self._logit_transform)

    @property
    def language_model(self) -> nn.Module:
        parts, body = family_of(self.model.config).vision, self.model.base_model
        return body.get_submodule(parts.language_model) if parts else body

    def _ints(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long).to(self.device, non_blocking=True)

    def _score(self, hidden: Tensor, targets: Tensor, head: HeadSettings) -> tuple[Tensor, Tensor]:
        weight = self.model.get_output_embeddings().weight
        return score_hidden(hidden, weight, targets, self._logit_transform, head)

    def _score_unpacked(self, pack: Pack, head: HeadSettings) -> tuple[Tensor, Tensor]:
        """Score one sequence through the model's own forward pass."""
        inputs, options = self._ints(pack.token_ids)[None], dict[str, Any](use_cache=False)
        # Counted from the end, since a model may return only the last logits.
        predictors = [place - len(pack.token_ids) for place in pack.predictors]
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            options["logits_to_keep"] = -min(predictors, default=-1)
        logits = self.model(input_ids=inputs, attention_mask=torch.ones_like(inputs), **options).logits[0]
        scaled = logits[self._ints(predictors)].float() / head.temperature
        return score_logits(scaled, self._ints(pack.targets))


def _layers(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
