"""The part of a model that reads images, and how their features and positions enter a pack."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from workers.errors import WorkerError
from workers.model.images import Pixels
from workers.model.parts import tower_of
from workers.packing import Pack
from workers.records import Image, ImageEncoding
from workers.settings import ImageSettings


@dataclass(frozen=True)
class Feed:
    """What a language model's layers read. Each tensor has a row for each token."""

    # Ids, or embeddings.
    tokens: Tensor
    # One for each token, or in the Qwen and GLM families its time, row and column.
    positions: Tensor
    # What Qwen3-VL adds after each of its first layers.
    additions: Sequence[Tensor] = ()
    # By prompt: how far the positions after it are from a plain count of its tokens.
    shifts: dict[range, int] = field(default_factory=dict)

    def arguments(self) -> dict[str, Any]:
        """Return it as transformers' keyword arguments, for a batch of one row."""
        tokens, positions = self.tokens, self.positions
        inputs: dict[str, Any] = {"input_ids" if tokens.ndim == 1 else "inputs_embeds": tokens[None]}
        if self.additions:
            everywhere = tokens.new_ones(1, len(tokens), dtype=torch.bool)
            inputs |= {"deepstack_visual_embeds": self.additions, "visual_pos_masks": everywhere}
        return inputs | {"position_ids": positions[None] if positions.ndim == 1 else positions.T[:, None]}


class Vision:
    def __init__(self, model: PreTrainedModel, settings: ImageSettings) -> None:
        self._body: Any = model.base_model
        self.settings, self._pixels = settings, Pixels(settings)
        self._tower = nn.ModuleList(tower_of(model))
        self._tower.requires_grad_(not settings.is_frozen)

    def encode(self, image: Image, device: torch.device) -> ImageEncoding:
        if image.encoded and self.settings.is_frozen:
            return image.encoded
        pixels = self._pixels(image.data)
        inputs = {name: tensor.to(device) for name, tensor in pixels.items()}
        output = self._body.get_image_features(**inputs, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        rows = [layer.flatten(0, -2) if isinstance(layer, Tensor) else torch.cat(layer) for layer in layers]
        return ImageEncoding(torch.stack(rows), pixels.get("image_grid_thw"))

    def feed(self, pack: Pack, token_ids: Tensor, *, is_sharded: bool) -> Feed:
        """Embed the tokens, with features where a prompt has an image. Other image tokens are plain text."""
        device, embeddings = token_ids.device, self._body.get_input_embeddings()(token_ids)
        positions = torch.tensor(pack.positions)
        if has_grid := hasattr(self._body, "get_rope_index"):
            positions = positions[:, None].repeat(1, 3)
        places, features, shifts = list[int](), list[Tensor](), dict[range, int]()
        for prompt, images in pack.images.items():
            encoded = [self.encode(image, device) for image in images]
            first = len(places)
            for image, encoding in zip(images, encoded, strict=True):
                places += self._places(pack, prompt[image.span.start : image.span.stop], encoding)
                features.append(encoding.features.to(device, embeddings.dtype))
            if has_grid:
                shifts[prompt] = self._place_on_grid(pack, prompt, places[first:], encoded, positions)
        additions = []
        if places:
            index = torch.tensor(places).to(device, non_blocking=True)
            at_input, *later = torch.cat(features, dim=1)
            embeddings = embeddings.index_copy(0, index, at_input)
            additions = [torch.zeros_like(embeddings).index_copy(0, index, layer) for layer in later]
        elif is_sharded and torch.is_grad_enabled():
            # FSDP sums the gradients that exist, so a rank without images must have the tower's too.
            embeddings = embeddings + sum(weight[:0].sum() for weight in self._tower.parameters())
        return Feed(embeddings, positions.to(device, non_blocking=True), additions, shifts)

    def _places(self, pack: Pack, span: range, encoded: ImageEncoding) -> list[int]:
        places = [place for place in span if pack.token_ids[place] == self._body.config.image_token_id]
        if len(places) != encoded.features.shape[1]:
            raise WorkerError(
                f"The processor gave an image {len(places)} tokens, but the model made "
                f"{encoded.features.shape[1]} features of it. Check data.mm_processor_kwargs, and that the "
                "processor's files belong to this model."
            )
        return places

    def _place_on_grid(
        self, pack: Pack, prompt: range, places: list[int], encoded: list[ImageEncoding], positions: Tensor
    ) -> int:
        """Set a prompt's positions, and return their shift: an image takes fewer positions than tokens."""
        token_ids = torch.tensor([pack.token_ids[prompt.start : prompt.stop]])
        is_image = torch.zeros_like(token_ids).index_fill_(1, torch.tensor(places) - prompt.start, 1)
        grids = torch.cat([grid for _, grid in encoded if grid is not None])
        rope, shift = self._body.get_rope_index(token_ids, mm_token_type_ids=is_image, image_grid_thw=grids)
        positions[prompt.start : prompt.stop] = rope[:, 0].T
        for segment in pack.segments:
            if segment.prefix and segment.prefix[0] == prompt.start:
                positions[segment.tokens.start : segment.tokens.stop] += int(shift)
        return int(shift)
