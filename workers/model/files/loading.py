"""Read configs, tokenizers and weights from a folder or the hub, with errors that a user can act on."""

import copy
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal

import torch
from transformers import (
    AutoConfig,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from workers.errors import WorkerError
from workers.model.families import is_wrapped, model_class
from workers.model.files.layout import FileLayout, read_processor
from workers.model.files.model_folder import describe_without, local_folder
from workers.model.files.overrides import Overrides, apply_overrides
from workers.model.files.tokenizer_files import read_tokenizer
from workers.model.files.weight_files import require_finite, stored_tensors, values
from workers.model.files.weight_fit import Fit, config_changes, unwrapping
from workers.model.layers.rotary_scaling import conflicting_spellings
from workers.model.parts import freeze_unused

_PASS_SETTINGS = {
    "return_dict": True,
    **dict.fromkeys(("output_attentions", "output_hidden_states", "output_router_logits"), False),
}


@contextmanager
def reading(what: str, path: str) -> Iterator[str]:
    """Yield the path to read. The libraries raise many kinds of error for one damaged or missing file."""
    local = local_folder(path)
    try:
        yield str(local or path)
    except (MemoryError, torch.OutOfMemoryError, WorkerError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise WorkerError(f"Cannot read the {what} of {path}: {cause}") from error


def load_config(path: str, trust_remote_code: bool, overrides: Overrides | None = None) -> PretrainedConfig:
    """Read the config as it is written and overridden. `SavedModel` corrects it to match the weights."""
    if (folder := local_folder(path)) and not (folder / CONFIG_NAME).exists():
        raise WorkerError(f"{path} {describe_without(CONFIG_NAME, folder)}")
    with reading("config", path) as source:
        config = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
        if conflict := conflicting_spellings(PretrainedConfig.get_config_dict(source)[0]):
            raise WorkerError(
                f"The {CONFIG_NAME} of {path} has {conflict}. Put what you mean into rope_parameters alone."
            )
    apply_overrides(config, overrides or {}, path)
    # What another trainer asked of its own passes says nothing about the model.
    for part in (config, config.get_text_config()):
        part.update({name: value for name, value in _PASS_SETTINGS.items() if hasattr(part, name)})
        if "flash" in str(part._attn_implementation):
            part._attn_implementation = None
    return config


def load_tokenizer(path: str, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    with reading("tokenizer", path) as source:
        tokenizer = read_tokenizer(source, trust_remote_code)
    # For a folder without tokenizer files, transformers may build one that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise WorkerError(f"{path} has no tokenizer. Save the model's tokenizer into that folder.")
    return tokenizer


class SavedModel:
    """A model's config beside the headers of its files. Without `download`, a hub's files may be unknown.

    `auto_class` is by default the policy's. A critic does not use a language model's head.
    """

    def __init__(
        self,
        path: str,
        trust_remote_code: bool,
        auto_class: Any = None,
        *,
        download: bool = False,
        uses_head: bool = True,
        overrides: Overrides | None = None,
    ) -> None:
        self.path, self._trusted = path, trust_remote_code
        self.config = config = load_config(path, trust_remote_code, overrides)
        # The fields that `overrides` set, with their whole new values.
        self.overridden = apply_overrides(copy.deepcopy(config), overrides, path) if overrides else {}
        self._auto_class = auto_class or model_class(config)
        # Only a reward model may be, and its quantiser decides what the files must hold.
        self._is_quantised = bool(getattr(config, "quantization_config", None))
        with reading("weights", path) as source:
            named = getattr(config, "transformers_weights", None)
            self.stored = {} if self._is_quantised else stored_tensors(source, named, download=download)
            # Settings in which `config` differs from the file.
            self.changes = config_changes(self.meta_model(), self.stored, uses_head) if self.stored else {}
        config.get_text_config().update(self.changes)
        config.update({name: value for name, value in self.changes.items() if hasattr(config, name)})

    def meta_model(self) -> PreTrainedModel:
        """Build it on the meta device: its layers and shapes, without weights."""
        with reading("config", self.path), torch.device("meta"):
            model = self._auto_class.from_config(copy.deepcopy(self.config), trust_remote_code=self._trusted)
        return freeze_unused(model)

    @cached_property
    def fit(self) -> Fit:
        return Fit(self.meta_model(), self.stored)

    def problem(self) -> str | None:
        """Why it cannot be loaded, as the rest of a sentence that begins with its path."""
        if self.stored:
            with reading("weights", self.path):
                return self.fit.problem()
        folder = local_folder(self.path)
        return describe_without("weights", folder) if folder and not self._is_quantised else None

    def layout(self) -> FileLayout:
        with reading("weights", self.path) as source, values() as read:
            carried = {stored.name: read(stored) for stored in self.fit.carried()}
            processor = read_processor(source) if is_wrapped(self.config) else {}
        # Names with another trainer's prefixes are not worth keeping.
        shapes = {} if unwrapping(self.stored) else {name: one.shape for name, one in self.stored.items()}
        return FileLayout(shapes, carried if shapes else {}, processor)

    def main_dtype(self) -> torch.dtype | None:
        """The precision that most of its values are stored in."""
        counts = Counter[torch.dtype | None]()
        for stored in self.stored.values():
            counts[stored.dtype] += (
                math.prod(stored.shape) if stored.dtype and stored.dtype.is_floating_point else 0
            )
        return max(counts, key=counts.__getitem__, default=None)


def load_model(
    auto_class: Any,
    path: str,
    *,
    dtype: torch.dtype | Literal["auto"],
    device: torch.device,
    trust_remote_code: bool,
    uses_head: bool = True,
    overrides: Overrides | None = None,
    **options: Any,
) -> PreTrainedModel:
    """Load a model in evaluation mode. With "auto", each weight keeps the precision of its file."""
    saved = SavedModel(
        path, trust_remote_code, auto_class, download=True, uses_head=uses_head, overrides=overrides
    )
    if problem := saved.problem():
        raise WorkerError(f"{path} {problem}")
    if saved.stored:
        options["config"] = saved.config
    if wrappers := unwrapping(saved.stored):
        options["key_mapping"] = wrappers
    with reading("weights", path) as source:
        model, report = auto_class.from_pretrained(
            source,
            dtype=(saved.main_dtype() or dtype) if dtype == "auto" else dtype,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **options,
        )
        if saved.stored:
            saved.fit.tie_head(model)
            if dtype == "auto":
                _keep_precisions(model, saved.fit)
            require_finite(dict(model.named_parameters()))
            model.file_layout = saved.layout()
    if missing := sorted(report["missing_keys"]):
        raise WorkerError(
            f"{path} lacks {len(missing)} of the weights of a {type(model).__name__}, such as {missing[0]}. "
            "Give a checkpoint that was trained as that kind of model."
        )
    if wrappers:
        # transformers would put them back into the names that an engine gets.
        model._weight_conversions = None
    return freeze_unused(model).to(device).eval()


def _keep_precisions(model: PreTrainedModel, fit: Fit) -> None:
    """transformers rounds all to one, although a merged or resized part is often saved in float32."""
    with values() as read:
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if (
                (stored := fit.placed.get(name))
                and stored.dtype != tensor.dtype
                and tensor.is_floating_point()
            ):
                tensor.data = read(stored)


def load_end_ids(path: str, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Every token that ends a response. Chat models often name theirs in only one of three places."""
    sources: list[Any] = [config.get_text_config(), tokenizer]
    with reading("generation config", path) as source:
        if cached_file(source, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False):
            sources.append(GenerationConfig.from_pretrained(source))
    ids: set[int] = set()
    for named in (getattr(source, "eos_token_id", None) for source in sources):
        if named is not None:
            ids.update([named] if isinstance(named, int) else named)
    return frozenset(ids)


def load_meta_model(
    path: str, trust_remote_code: bool, overrides: Overrides | None = None
) -> PreTrainedModel:
    """A causal model's layers and shapes, without weights."""
    return SavedModel(path, trust_remote_code, overrides=overrides).meta_model()
