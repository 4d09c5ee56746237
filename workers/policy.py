"""A causal language model that scores groups, with the prompt computed once where that is exact."""

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from workers.attention import Attention, PackedAttention, install_attention
from workers.errors import WorkerError
from workers.families import logit_transform, plain_path_reason
from workers.head import HeadSettings, finish_logits, score_hidden, score_logits
from workers.loading import load_config, load_model
from workers.matmul import use_fast_linear
from workers.packing import Budget, GroupShape, MicroBatch, Pack, plan_micro_batches
from workers.ranks import Ranks
from workers.records import Group, TokenScores


class Policy(nn.Module):
    """The model stays in evaluation mode, also while it trains: dropout would make a ratio differ from 1."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model.eval()
        # Those that the weights are spread over.
        self.ranks = Ranks()
        self.shares_prompt = plain_path_reason(model.config) is None
        if self.shares_prompt:
            install_attention(model)
            use_fast_linear(model)

    @classmethod
    def load(
        cls, path: str, dtype: torch.dtype | Literal["auto"], device: torch.device, trust_remote_code: bool
    ) -> Self:
        return cls(cls._load_as(AutoModelForCausalLM, path, dtype, device, trust_remote_code))

    @staticmethod
    def _load_as(
        auto_class: Any,
        path: str,
        dtype: torch.dtype | Literal["auto"],
        device: torch.device,
        trust_remote_code: bool,
    ) -> PreTrainedModel:
        config = load_config(path, trust_remote_code)
        # With no precision in the config, "auto" is that of the weights themselves.
        config.dtype = None
        # transformers' default kernel leaves out the cap on attention scores without saying so.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None
        return load_model(
            auto_class,
            path,
            dtype=dtype,
            device=device,
            trust_remote_code=trust_remote_code,
            attn_implementation="eager" if capped else None,
            **({"config": config} if dtype == "auto" else {}),
        )

    @property
    def device(self) -> torch.device:
        return self.model.device

    def with_weights(self, weights: Iterable[Tensor]) -> "Policy":
        """A frozen copy that uses the given tensors, one for each of `parameters()`, without copying them."""
        replacements = {
            id(own): nn.Parameter(weight.detach(), requires_grad=False)
            for own, weight in zip(self.parameters(), weights, strict=True)
        }
        return copy.deepcopy(self, memo=replacements)

    def blocks(self) -> list[nn.Module]:
        """The layers, as units of checkpointing and sharding."""
        names = self.model._no_split_modules or ()
        blocks: list[nn.Module] = [m for m in self.modules() if isinstance(m, GradientCheckpointingLayer)]
        return blocks or [m for m in self.modules() if type(m).__name__.removeprefix("FSDP") in names]

    def enable_gradient_checkpointing(self) -> None:
        """transformers' own switch acts only in training mode, which also turns dropout on."""
        if not (blocks := self.blocks()):
            raise WorkerError(
                f"{type(self.model).__name__} names no layers to checkpoint. "
                "Set actor_rollout_ref.model.enable_gradient_checkpointing=false."
            )
        for block in blocks:
            block.forward = partial(_checkpointed, block.forward)

    def micro_batches(self, groups: dict[int, Group], budget: Budget) -> list[MicroBatch]:
        shapes = {
            index: GroupShape(
                len(group.prompt_ids), [len(response.token_ids) for response in group.responses]
            )
            for index, group in groups.items()
        }
        batches = plan_micro_batches(shapes, budget if self.shares_prompt else Budget(sequences=1))
        # Every pass gathers weights from all ranks, so a rank with less to do makes empty passes.
        return batches + [
            MicroBatch() for _ in range(self.ranks.most(len(batches), self.device) - len(batches))
        ]

    def forward(self, pack: Pack, head: HeadSettings) -> tuple[Tensor, Tensor]:
        """The log-prob and entropy of each of the pack's targets: twice [tokens]."""
        token_ids, positions, predictors, targets = self._on_device(pack)
        if not self.shares_prompt:
            return score_logits(self._last_logits(token_ids, len(targets)) / head.temperature, targets)
        hidden = self.hidden_states(token_ids, positions, PackedAttention(pack.segments, self.device))
        weight = self.model.get_output_embeddings().weight
        transform = logit_transform(self.model.config)
        return score_hidden(hidden.index_select(0, predictors), weight, targets, transform, head)

    @torch.no_grad()
    def score(self, groups: Sequence[Group], budget: Budget, head: HeadSettings) -> list[list[TokenScores]]:
        """Log-probs and entropy for each response of each group, without gradients."""
        scores: dict[tuple[int, int], TokenScores] = {}
        for batch in self.micro_batches(dict(enumerate(groups)), budget):
            scores |= split_scores(groups, batch, *self(pack_of(groups, batch), head))
        self.release_gathered_weights()
        return by_group(groups, scores)

    def release_gathered_weights(self) -> None:
        """Without a backward pass to follow, FSDP may keep whole weights in place of the shards."""
        if self.ranks.size > 1:
            for unit in (*self.blocks(), self):
                unit.reshard()  # type: ignore[operator]

    def hidden_states(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """[tokens], [tokens] -> [tokens, hidden]. Only for a model that shares the prompt."""
        output = self.model.base_model(
            input_ids=token_ids[None],
            position_ids=positions[None],
            use_cache=False,
            cohort_attention=attention,
        )
        return output.last_hidden_state.squeeze(0)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocabulary] in float32, for sampling."""
        return finish_logits(self.model.get_output_embeddings()(hidden), logit_transform(self.model.config))

    def _on_device(self, pack: Pack) -> list[Tensor]:
        columns = (pack.token_ids, pack.positions, pack.predictors, pack.targets)
        return [
            torch.tensor(values, dtype=torch.long).to(self.device, non_blocking=True) for values in columns
        ]

    def _last_logits(self, token_ids: Tensor, count: int) -> Tensor:
        options: dict[str, Any] = {"use_cache": False}
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            options["logits_to_keep"] = max(count, 1)
        inputs = token_ids[None]
        logits = self.model(input_ids=inputs, attention_mask=torch.ones_like(inputs), **options).logits[0]
        return logits[len(logits) - count :].float()


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def pack_of(groups: Sequence[Group], batch: MicroBatch) -> Pack:
    pack = Pack()
    for index, responses in batch.pieces:
        pack.add(groups[index].prompt_ids, [groups[index].responses[i].token_ids for i in responses])
    if not batch.pieces:
        pack.add([0], [[0]])
    return pack


def response_lengths(groups: Sequence[Group], batch: MicroBatch) -> list[int]:
    return [len(groups[group].responses[response].token_ids) for group, response in batch.rows]


def split_scores(
    groups: Sequence[Group], batch: MicroBatch, logprobs: Tensor, entropy: Tensor
) -> dict[tuple[int, int], TokenScores]:
    """A micro-batch's flat results, by group and response index."""
    if not batch.pieces:
        return {}
    lengths = response_lengths(groups, batch)
    # Copies, since a view that is sent to another process takes all of its base along.
    parts = (
        [part.clone() for part in values.detach().cpu().split(lengths)] for values in (logprobs, entropy)
    )
    return dict(zip(batch.rows, map(TokenScores, *parts), strict=True))


def by_group(groups: Sequence[Group], scores: dict[tuple[int, int], TokenScores]) -> list[list[TokenScores]]:
    return [[scores[index, i] for i in range(len(group.responses))] for index, group in enumerate(groups)]
