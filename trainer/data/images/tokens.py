"""The tokens that a model's processor gives an image, and a length limit that leaves them whole."""

from collections.abc import Callable, Sequence
from typing import Any

import PIL.Image
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from trainer.base.errors import UserError
from trainer.config.keys import nearest
from trainer.data.images.column import PLACEHOLDER
from workers.model.images import load_processor

_KEY = "data.mm_processor_kwargs"


class ImageTokens:
    def __init__(
        self, path: str, model: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, options: dict[str, Any]
    ) -> None:
        self._processor: Any = load_processor(path, tokenizer)
        self._token = model.image_token_id
        self.options = options = _with_areas_as_size(options, self._processor.image_processor, model)
        # Qwen's and GLM's templates put a token before and after the placeholder.
        prefix = "image" if hasattr(model, "image_start_token_id") else "vision"
        self._frame = [getattr(model, f"{prefix}_{side}_token_id", None) for side in ("start", "end")]
        framed = [token for token in (self._frame[0], self._token, self._frame[1]) if token is not None]
        self.text = "".join(tokenizer.convert_ids_to_tokens(framed))
        self.chat_template = self._processor.chat_template
        self._by_size: dict[tuple[int, int], list[int]] = {}
        known = self._processor.image_processor.valid_kwargs.__annotations__.keys() - {"return_tensors"}
        for name in options.keys() - known:
            raise UserError(
                f"The processor of {path} has no setting {_KEY}.{name}. The nearest is "
                f"{nearest(name, known)[0]}."
            )

    def expand(
        self, ids: Sequence[int], sizes: Sequence[tuple[int, int]], where: str
    ) -> tuple[list[int], list[range]]:
        """The prompt with each placeholder replaced, and where each image then lies."""
        if (count := list(ids).count(self._token)) != len(sizes):
            raise UserError(
                f"{where}: the prompt has {count} placeholders for images, but the row has {len(sizes)} "
                f"images. Write {PLACEHOLDER} once for each."
            )
        expanded, spans = list[int](), list[range]()
        for token in ids:
            if token == self._token:
                image_ids = self._tokens_for(sizes[len(spans)], where)
                spans.append(range(len(expanded), len(expanded) + len(image_ids)))
                expanded += image_ids
            else:
                expanded.append(token)
        return expanded, spans

    def truncate(
        self,
        ids: list[int],
        spans: list[range],
        limit: int,
        keep: Callable[[list[int], int], list[int]],
        where: str,
    ) -> tuple[list[int], list[range]]:
        """Only text is cut. `keep(ids, limit)` returns the places of the tokens that stay."""
        whole = {place for span in spans for place in span}
        whole |= {place for place, token in enumerate(ids) if token in self._frame}
        if len(whole) >= limit:
            raise UserError(
                f"{where}: the images alone have {len(whole):,} tokens, which leaves no room in "
                f"data.max_prompt_length={limit}. Raise that, drop such rows with "
                f"data.filter_overlong_prompts=true, or have smaller images made with {_KEY}."
            )
        text = [place for place in range(len(ids)) if place not in whole]
        kept = sorted(whole.union(text[i] for i in keep([ids[place] for place in text], limit - len(whole))))
        moved = [range(kept.index(span[0]), kept.index(span[-1]) + 1) for span in spans]
        return [ids[place] for place in kept], moved

    def _tokens_for(self, size: tuple[int, int], where: str) -> list[int]:
        """Ask the processor once for each size, on which alone an image's tokens depend."""
        if size not in self._by_size:
            try:
                processed = self._processor(
                    text=[self._processor.image_token],
                    images=[[PIL.Image.new("RGB", size)]],
                    text_kwargs={"add_special_tokens": False},
                    images_kwargs=dict(self.options),
                )
            except Exception as error:  # Each processor refuses a shape or a setting in its own way.
                raise UserError(
                    f"{where}: the model's processor cannot take an image of {size[0]} x {size[1]} pixels "
                    f"({error}). Fix the image or {_KEY}."
                ) from error
            self._by_size[size] = list(processed["input_ids"][0])
        return self._by_size[size]


def _with_areas_as_size(options: dict[str, Any], processor: Any, model: PretrainedConfig) -> dict[str, Any]:
    """Qwen-VL's users know these names, which some versions of transformers ignore unless both are set."""
    names = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
    if not (options.keys() & names and hasattr(model, "vision_start_token_id")):
        return options
    if "size" in options:
        raise UserError(f"{_KEY} has both size and min_pixels or max_pixels. Keep one kind.")
    size = {edge: options.get(name, processor.size[edge]) for name, edge in names.items()}
    return {name: value for name, value in options.items() if name not in names} | {"size": size}
