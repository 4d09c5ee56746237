"""From an image file's bytes to what a model's own processor makes of it."""

import base64
import io
from functools import cached_property
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from workers.model.files.loading import load_config, reading
from workers.settings import ImageSettings

# Decoded, an image of this size takes 200 MB.
MAX_PIXELS = 2**26
# Pillow reads others too, some of them by running another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def decode(data: bytes) -> PIL.Image.Image:
    """Upright and in RGB, with white behind what is transparent. The ValueError says what is wrong."""
    too_large = ValueError(f"has more than {MAX_PIXELS:,} pixels. Scale it down")
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height <= MAX_PIXELS and image.mode not in ("F", "I"):
            return _in_rgb(PIL.ImageOps.exif_transpose(image))
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except PIL.UnidentifiedImageError:
        raise ValueError(f"is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each format's decoder has errors of its own.
        raise ValueError(f"is damaged ({error})") from None
    if image.mode in ("F", "I"):
        raise ValueError("has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits")
    raise too_large


def _in_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow would clip it to white.
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def data_url(data: bytes) -> str:
    """The image as `decode` returns it, in a format that every server reads."""
    decode(data).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


class Pixels:
    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings

    def __call__(self, *images: bytes) -> dict[str, Tensor]:
        """For the images of one prompt."""
        outputs = self._processor([list(map(decode, images))], return_tensors="pt", **self._settings.options)
        names = ("pixel_values", "pixel_attention_mask", "image_grid_thw")
        return {name: outputs[name] for name in names if name in outputs}

    @cached_property
    def _processor(self) -> Any:
        with reading("image processor", self._settings.model_path) as source:
            return AutoImageProcessor.from_pretrained(source)


def load_processor(path: str, tokenizer: PreTrainedTokenizerBase) -> ProcessorMixin:
    """Without its part for videos, which would need torchvision."""
    whole: Any = PROCESSOR_MAPPING[type(load_config(path, False))]
    parts = classmethod(lambda _: ["image_processor", "tokenizer"])
    with reading("processor", path) as source:
        kind: Any = type(whole.__name__, (whole,), {"get_attributes": parts})
        settings, _ = kind.get_processor_dict(source)
        return kind.from_args_and_dict([AutoImageProcessor.from_pretrained(source), tokenizer], settings)
