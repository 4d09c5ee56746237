"""A transformers language model that scores groups, computing each group's prompt only once.

A micro-batch is one `Pack`: an unpadded row of each prompt followed by its responses. Most layers work by
token, and run on that row as they are. Attention (`attention.py`) and a hybrid model's recurrences
(`mixing/recurrent.py`) let each response see its prompt but no other response. Log-probs and gradients equal
those of running every sequence alone.

A model that fails the trial in `sharing.py` takes the unpacked fallback: one sequence in each forward pass.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from workers.errors import WorkerError
from workers.model.attention import PackedAttention
from workers.model.families import family_of
from workers.model.files.mapping import load_for_training
from workers.model.files.overrides import Overrides
from workers.model.layers.blocks import blocks_of, checkpoint_blocks
from workers.model.layers.comparison import ExactKl, compare_hidden, compare_logits, comparison_for
from workers.model.layers.fused import use_fused_layers
from workers.model.layers.head import absorb_bias, collision_scores, finish_logits, score_hidden, score_logits
from workers.model.layers.rotary_scaling import fix_frequencies
from workers.model.layers.sequence_parallel import SequenceSplit
from workers.model.mixing.context import Mixers, mixing
from workers.model.mixing.hooks import install_mixers
from workers.model.mixing.recurrent import PackedRecurrence
from workers.model.parts import language_model_of
from workers.model.sharing import anatomy_of
from workers.model.vision import Feed, Vision
from workers.native.gradients import add_embedding_gradient_in_place
from workers.native.matmul import use_fast_linear
from workers.packing import GroupShape, MicroBatch, Pack, TokenBudget, plan_micro_batches
from workers.ranks import Ranks
from workers.records import Batch, Group, Image, ImageEncoding, TokenOutputs
from workers.settings import HeadSettings, ImageSettings


class Policy(nn.Module):
    """Turns packs into log-probs. The model stays in evaluation mode, as dropout would distort the ratios."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model.eval()
        self.vision: Vision | None = None
        # `training/sharding.py` sets these three.
        self.ranks = Ranks()
        self.sharded_on: torch.device | None = None
        self.split: SequenceSplit | None = None
        # A worker sets this once the teachers have started.
        self.exact_kl: ExactKl | None = None
        fix_frequencies(model, 0)
        self.anatomy = anatomy_of(model.config)
        self.shares_prompt = self.anatomy.unpacked_reason is None
        if self.shares_prompt:
            install_mixers(model)
            use_fast_linear(model)
            add_embedding_gradient_in_place(model.get_input_embeddings())
            use_fused_layers(self.language_model, family_of(model.config.get_text_config()).fused_layers)

    @classmethod
    def load(
        cls,
        path: str,
        dtype: torch.dtype | Literal["auto"],
        device: torch.device,
        trust_remote_code: bool,
        overrides: Overrides | None = None,
    ) -> Self:
        """Load a folder or a hub name. With "auto", the weights stay memory-mapped, ready for sharding."""
        return cls(load_for_training(path, dtype, device, trust_remote_code, overrides=overrides))

    @torch.no_grad()
    def score(
        self, batch: Batch, budget: TokenBudget, head: HeadSettings, planned: list[MicroBatch] | None = None
    ) -> TokenOutputs:
        """Run a batch without gradients, as `planned` if it is. The result is [tokens], on the CPU."""
        outputs = TokenOutputs.zeros(len(batch.loss_mask))
        for micro_batch in planned or self.micro_batches(dict(enumerate(batch.groups)), budget):
            part = self(Pack.of(batch.groups, micro_batch), head)
            if rows := micro_batch.rows_in(batch):
                outputs.put(batch.tokens_of(rows), part)
        self.release_gathered_weights()
        return outputs

    @torch.no_grad()
    def score_against_teachers(
        self, batch: Batch, budget: TokenBudget, head: HeadSettings, planned: list[MicroBatch] | None = None
    ) -> Batch:
        """As `score`, but the result is a batch without groups, which has `compared`."""
        fields: dict[str, Tensor] = {}
        for micro_batch in planned or self.micro_batches(dict(enumerate(batch.groups)), budget):
            pack = Pack.of(batch.groups, micro_batch)
            if rows := micro_batch.rows_in(batch):
                batch.fill(fields, rows, {"compared": self.compare(pack, head, batch.select(rows))[1]})
            else:
                self(pack, head)
        self.release_gathered_weights()
        return Batch([], batch.loss_mask).with_tensors(fields)

    def micro_batches(self, groups: dict[int, Group], budget: TokenBudget) -> list[MicroBatch]:
        """Plan the passes over groups that no other rank shares in, keyed by their index in a batch."""
        shapes = {index: GroupShape.of(group) for index, group in groups.items()}
        if self.split:
            budget = budget.over(self.split.group.size())
        return plan_micro_batches(shapes, budget if self.shares_prompt else TokenBudget(sequences=1))

    def forward(self, pack: Pack, head: HeadSettings) -> TokenOutputs:
        """Return the log-prob and entropy of each of the pack's targets. Both are [targets]."""
        if not self.shares_prompt:
            return self._score_unpacked(pack, head)

        def score(hidden: Tensor, places: Sequence[int]) -> TokenOutputs:
            return self._apply_head(hidden, self._ints([pack.targets[place] for place in places]), head)

        return TokenOutputs(*self._on_predictors(pack, score))

    def compare(self, pack: Pack, head: HeadSettings, taught: Batch) -> tuple[TokenOutputs, Tensor]:
        """As `forward`, and the comparison with a teacher that `Batch.compared` describes.

        `taught` is on the host, and has the teacher's fields for the pack's targets.
        """
        if not self.shares_prompt:
            logits = self._unpacked_logits(pack) / head.temperature
            comparison = comparison_for(taught, range(len(logits)), self.exact_kl, self.device)
            return TokenOutputs(*score_logits(logits, self._ints(pack.targets))), compare_logits(
                logits, comparison
            )

        def score(hidden: Tensor, places: Sequence[int]) -> tuple[Tensor, ...]:
            hidden, weight = self._head_inputs(hidden)
            targets, transform = self._ints([pack.targets[p] for p in places]), self.anatomy.logit_transform
            comparison = comparison_for(taught, places, self.exact_kl, self.device)
            compared = compare_hidden(hidden, weight, transform, head, comparison)
            return *score_hidden(hidden, weight, targets, transform, head), compared

        logprobs, entropy, compared = self._on_predictors(pack, score)
        return TokenOutputs(logprobs, entropy), compared

    def _on_predictors(
        self, pack: Pack, score: Callable[[Tensor, Sequence[int]], Sequence[Tensor]]
    ) -> Sequence[Tensor]:
        """Call `score` with the hidden states that predict some of the targets, and those targets' places."""

        def run(feed: Feed, mixers: Mixers, predictors: list[int], places: Sequence[int]) -> Sequence[Tensor]:
            return score(self.hidden_states(feed, mixers).index_select(0, self._ints(predictors)), places)

        inputs = self.feed(pack), self.mixers(pack), pack.predictors
        # With sequence parallelism, each rank scores one shard of the pack.
        return self.split.score(run, *inputs) if self.split else run(*inputs, range(len(pack.targets)))

    def feed(self, pack: Pack) -> Feed:
        """Put the pack's tokens and positions on the device, with any images encoded in their places."""
        if self.vision:
            return self.vision.feed(pack, self._ints(pack.token_ids), is_sharded=bool(self.sharded_on))
        assert not pack.images
        return Feed(self._ints(pack.token_ids), self._ints(pack.positions))

    def mixers(self, pack: Pack) -> Mixers:
        return Mixers(
            PackedAttention(pack.segments, self.device), PackedRecurrence(pack.segments, self.device)
        )

    def hidden_states(self, feed: Feed, mixers: Mixers) -> Tensor:
        """Run the model's layers, whose tokens meet through `mixers`. Returns [input tokens, hidden]."""
        with mixing(mixers, feed.positions):
            output = self.language_model(**feed.arguments(), use_cache=False)
        return output.last_hidden_state.squeeze(0)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocabulary] in float32, for sampling."""
        return finish_logits(self.model.get_output_embeddings()(hidden), self.anatomy.logit_transform)

    def _apply_head(self, hidden: Tensor, targets: Tensor, head: HeadSettings) -> TokenOutputs:
        """[targets, hidden] and [targets] -> their outputs, without ever holding all the logits."""
        hidden, weight = self._head_inputs(hidden)
        return TokenOutputs(*score_hidden(hidden, weight, targets, self.anatomy.logit_transform, head))

    def _head_inputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return an input and a weight whose product is the head's output."""
        layer = self.model.get_output_embeddings()
        return (hidden, layer.weight) if layer.bias is None else absorb_bias(hidden, layer)

    def _score_unpacked(self, pack: Pack, head: HeadSettings) -> TokenOutputs:
        score = collision_scores if head.collision_entropy else score_logits
        return TokenOutputs(*score(self._unpacked_logits(pack) / head.temperature, self._ints(pack.targets)))

    def _unpacked_logits(self, pack: Pack) -> Tensor:
        """Run one response through the model's own forward pass. Returns [targets, vocabulary]."""
        inputs, rows, columns = self._unpacked(pack)
        options = dict[str, Any](use_cache=False)
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            options["logits_to_keep"] = -min(columns, default=-1)
        logits = self.model(input_ids=inputs, attention_mask=torch.ones_like(inputs), **options).logits
        return logits[self._ints(rows), self._ints(columns)].float()

    def _unpacked(self, pack: Pack) -> tuple[Tensor, list[int], list[int]]:
        """Return [sequences, longest] token ids, and each predictor's row and column among them.

        An episode's sequences share one pass, since all ranks must make equally many. Padding follows the
        tokens, so a causal model does not read it. Columns count from the end, as a model may return only
        its last logits.
        """
        sequences = pack.sequences()
        inputs = [self._ints([pack.token_ids[index] for index in sequence]) for sequence in sequences]
        row_of = {index: row for row, sequence in enumerate(sequences) for index in sequence}
        longest = max(map(len, sequences))
        columns = [pack.positions[index] - longest for index in pack.predictors]
        return pad_sequence(inputs, batch_first=True), [row_of[index] for index in pack.predictors], columns

    def _ints(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long).to(self.device, non_blocking=True)

    @property
    def device(self) -> torch.device:
        return self.sharded_on or self.model.device

    @property
    def language_model(self) -> nn.Module:
        return language_model_of(self.model)

    def blocks(self) -> list[nn.Module]:
        return blocks_of(self.model)

    def input_tokens(self, micro_batch: MicroBatch) -> int:
        """Count the tokens that pass through this rank's layers."""
        return len(self.split.shard(micro_batch.tokens)) if self.split else micro_batch.tokens

    def enable_gradient_checkpointing(self) -> None:
        checkpoint_blocks(self.model)

    def for_sequences_of(self, longest: int | None) -> Self:
        """Fix length-dependent rotary frequencies to those of the run's longest possible sequence."""
        fix_frequencies(self.model, longest or 0)
        return self

    def read_images(self, settings: ImageSettings | None) -> Self:
        """Enable image inputs, unless `settings` is None."""
        if settings and not self.shares_prompt:
            raise WorkerError(f"This model cannot train on images, as {self.anatomy.unpacked_reason}.")
        self.vision = Vision(self.model, settings) if settings else None
        return self

    @torch.no_grad()
    def encode_images(self, images: Sequence[Image]) -> list[ImageEncoding]:
        """Run the vision tower. The results are on the CPU."""
        assert self.vision is not None
        encodings = (self.vision.encode(image, self.device) for image in images)
        return [ImageEncoding(features.cpu(), grid) for features, grid in encodings]

    def with_weights(self, weights: Iterable[Tensor]) -> "Policy":
        """Return a frozen copy that uses these very tensors, one for each of `parameters()`."""
        replacements = {
            id(parameter): nn.Parameter(weight.detach(), requires_grad=False)
            for parameter, weight in zip(self.parameters(), weights, strict=True)
        }
        return copy.deepcopy(self, memo=replacements)

    def release_gathered_weights(self) -> None:
        """Go back to shards. Without a backward pass to follow, FSDP may keep whole weights."""
        for unit in self.modules() if self.sharded_on else ():
            if isinstance(unit, FSDPModule):
                unit.reshard()
