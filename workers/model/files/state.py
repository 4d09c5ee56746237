"""A model's tensors on disk: `torch.distributed.checkpoint` files, and transformers folders."""

import copy
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.initialization import no_init_weights

from workers.errors import WorkerError
from workers.model.families import has_text_only_class, model_class
from workers.model.files.checkpoint_reader import SafeReader
from workers.model.files.layout import FileLayout, conversions_for_vllm
from workers.model.files.mapping import named_weights, saved_buffers
from workers.model.parts import text_only_name, tower_names
from workers.ranks import Weights, in_buckets

# Within a role's folder: the config, generation config and tokenizer, as transformers saves them.
DESCRIPTION = "huggingface"
# torch keeps a copy of all of a file's tensors in the host's memory until it has written the last.
FILE_BYTES = 2**30


def fingerprint(model: PreTrainedModel) -> str:
    """Tells models apart by a sample of every weight, whatever precision they were loaded in."""
    checksum, names = 0, text_only_names(model)
    for name, weight in named_weights(model):
        checksum = checksum_with(checksum, name, weight, names)
    return f"{checksum:08x}"


def checksum_with(checksum: int, name: str, weight: Tensor, names: Mapping[str, str]) -> int:
    """Add the next weight to a fingerprint's checksum. `names` are the model's `text_only_names`."""
    if names and name not in names:
        return checksum
    sample = weight.detach().flatten()[:: max(1, weight.numel() // 1024)].bfloat16().float().cpu()
    return zlib.crc32(names.get(name, name).encode() + sample.numpy().tobytes(), checksum)


def text_only_names(model: PreTrainedModel) -> dict[str, str]:
    """For a wrapped model that can be loaded without its towers, what its other tensors are then called.

    Stored runs hold such a model, as Qwen3.5 is, in either way. So both ways have one fingerprint, and a
    checkpoint of the language model alone is read by these names.
    """
    if not (model.can_generate() and has_text_only_class(model.config)):
        return {}
    return {name: text_only_name(name) for name in model.state_dict().keys() - tower_names(model)}


def as_in_a_file(model: PreTrainedModel, weights: Weights) -> Weights:
    """vLLM knows the names and layouts of checkpoint files, which transformers changes as it loads some.

    A tied weight comes under each of its names, since vLLM unties a model whose file has both.
    """
    sources, copies = dict(model.all_tied_weights_keys), dict[str, Tensor]()
    converter: Any = copy.copy(model)
    converter._weight_conversions = conversions_for_vllm(model)
    for name, weight in weights:
        copies |= {tied: weight for tied, source in sources.items() if source == name}
        # A model whose file holds two different weights is not tied, whatever its config says.
        sources.pop(name, None)
        if model.config.model_type == "gpt_oss" and ".experts." in name:
            # vLLM's reload loses this model's experts unless they come one by one.
            yield from ((name.replace(".experts.", f".experts.{i}."), one) for i, one in enumerate(weight))
        else:
            yield from revert_weight_conversion(converter, {name: weight}).items()
    yield from revert_weight_conversion(converter, {n: w for n, w in copies.items() if n in sources}).items()


@contextmanager
def transfer(action: str, folder: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            yield
    except dcp.CheckpointException as error:
        cause: BaseException = next(iter(error.failures.values()))[0]
        raise WorkerError(f"Cannot {action} {folder}: {cause}") from None
    except SafetensorError as error:
        raise WorkerError(f"Cannot {action} {folder}: {error}") from None


class _Writer(dcp.FileSystemWriter):
    """torch reports some failed writes in its own words, with the system's reason as their context.

    An error loses its context on the way between ranks, so the reason is raised where the write failed.
    """

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results: list[WriteResult] = []
        try:
            for part in _one_for_each_file(plan, planner):
                results += super().write_data(part, planner).wait()
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        written: Future[list[WriteResult]] = Future()
        written.set_result(results)
        return written


def _one_for_each_file(plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Iterator[dcp.SavePlan]:
    tensors = ((str(i), cast(Tensor, planner.resolve_data(item))) for i, item in enumerate(plan.items))
    for number, bucket in enumerate(in_buckets(tensors, FILE_BYTES)):
        prefix = plan.storage_data.prefix + (f"{number}_" if number else "")
        items = [plan.items[int(i)] for i in bucket]
        yield replace(plan, items=items, storage_data=replace(plan.storage_data, prefix=prefix))


def write_tensors(tensors: dict[str, Any], folder: Path) -> None:
    """Where the model is sharded, every rank calls this and writes its own shards."""
    with transfer("write", folder):
        # Copies that are made ahead would be pinned, and torch never gives pinned memory back.
        dcp.save(tensors, storage_writer=_Writer(folder, per_thread_copy_ahead=0))


def read_tensors(tensors: dict[str, Any], folder: Path) -> None:
    """Fill the tensors in place. They may be sharded in another way than when they were written."""
    reader = SafeReader(folder)
    with transfer("read", folder):
        dcp.load(tensors, storage_reader=reader)


def list_end_ids(model: PreTrainedModel, end_ids: frozenset[int]) -> None:
    """So that the saved model ends its responses where training ended them."""
    if model.can_generate():
        listed = model.generation_config.eos_token_id
        listed = [listed] if isinstance(listed, int) else list(listed or ())
        if missing := sorted(end_ids.difference(listed)):
            model.generation_config.eos_token_id = listed + missing


def write_description(model: PreTrainedModel, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    if model._auto_class is not None:
        folder.mkdir(parents=True, exist_ok=True)
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        # Its own save_pretrained refuses settings that many published models come with.
        model.generation_config.to_json_file(folder / "generation_config.json")


def blank_model(config: PretrainedConfig, dtype: torch.dtype, trust_remote_code: bool) -> PreTrainedModel:
    """On the CPU. Its weights are unwritten memory, which costs nothing until it is filled."""
    with no_init_weights():
        model = model_class(config).from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code
        )
    model.tie_weights()
    # As when it is loaded: a router's bias decides between experts by less than bfloat16 can tell.
    for pattern, kept in model._get_dtype_plan(dtype).items():
        for name, buffer in model.named_buffers():
            if re.search(pattern, name) and buffer.is_floating_point():
                buffer.data = buffer.to(kept)
    return model


def write_pretrained(
    model: PreTrainedModel, tensors: Weights, generation: GenerationConfig, folder: Path, layout: FileLayout
) -> None:
    """Fill a blank model with named weights and buffers, and save it as a transformers folder in `layout`."""
    unfilled = dict(model.named_parameters()) | saved_buffers(model)
    for name, tensor in tensors:
        unfilled.pop(name).data = tensor.detach().cpu()
    if unfilled:
        raise RuntimeError(f"{len(unfilled)} tensors were not given, such as {next(iter(unfilled))}")
    model.generation_config = GenerationConfig()
    cast(Any, model)._weight_conversions = layout.conversions(model)
    with transfer("write", folder):
        model.save_pretrained(folder, state_dict=model.state_dict() | dict(layout.carried))
    layout.write_processor(folder)
    generation.to_json_file(folder / "generation_config.json")
