"""vLLM inside a worker's process. The workers of a tensor-parallel group must all make the same calls."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import torch
import torch.distributed as dist

from workers.errors import WorkerError
from workers.ranks import Weights
from workers.runtime.usage import gpu_peaks
from workers.settings import EngineSettings

# Cohort sets these from its own keys, and another value would make a result wrong.
RESERVED_OPTIONS = frozenset({
    "config_format", "distributed_executor_backend", "dtype", "enable_sleep_mode", "generation_config",
    "gpu_memory_utilization", "load_format", "logprobs_mode", "model", "override_generation_config", "runner",
    "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "trust_remote_code",
    "mm_processor_kwargs",
})  # fmt: skip

_DEFAULT_ENVIRONMENT = {
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_NO_USAGE_STATS": "1",
    # These reach across GPUs, and Ray shows a worker only its own.
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
}
_HARMLESS_WARNINGS = {
    # That layer has no weights.
    "vllm.model_executor.model_loader.reload.layerwise": r"RotaryEmbedding\w*: Failed to load weights",
    "vllm.v1.worker.cpu_worker": "sleep mode is not supported on CPU|after the thread binding",
    # Cohort renders the chats itself, and names the end tokens in each request.
    "vllm.renderers.base": "Chat template warmup failed|Using None for EOS token id",
    # Cohort draws from generators of its own.
    "vllm.engine.arg_utils": "The global random seed is set",
}


class Vllm:
    """One a process: vLLM keeps its process groups and its sleeping memory in globals."""

    def __init__(
        self, path: str, trust_remote_code: bool, device: torch.device, settings: EngineSettings, **role: Any
    ) -> None:
        self._on_gpu = on_gpu = device.type == "cuda"
        os.environ.update(_DEFAULT_ENVIRONMENT | dict(os.environ))
        # Every rank would give the same warnings.
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR" if dist.get_rank() else "WARNING")
        for name, pattern in _HARMLESS_WARNINGS.items():
            logging.getLogger(name).addFilter(partial(_lacks, pattern))
        if on_gpu and "VLLM_CACHE_ROOT" not in os.environ:
            # By the GPU, since the ranks of separate engines all start at 0.
            visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.current_device()
            gpu = visible.split(",")[index] if visible else index
            os.environ["VLLM_CACHE_ROOT"] = str(_cache_on_this_node() / f"gpu{gpu}")
        threads = torch.get_num_threads()
        os.environ.update(
            VLLM_ENABLE_V1_MULTIPROCESSING="0",
            RANK=str(dist.get_rank()),
            WORLD_SIZE=str(dist.get_world_size()),
            LOCAL_RANK=str(torch.cuda.current_device() if on_gpu else 0),
        )
        self._section = settings.section
        options: dict[str, Any] = {
            "max_num_seqs": settings.max_sequences,
            "max_num_batched_tokens": settings.max_tokens,
            "skip_tokenizer_init": True,
            "disable_custom_all_reduce": True,
            "disable_log_stats": True,
            "use_tqdm_on_load": False,
        }
        if settings.tensor_parallel > 1:
            options["compilation_config"] = {"pass_config": {"fuse_allreduce_rms": False}}
        source = path
        if glob.has_magic(path):
            # vLLM would read the folder's name as a pattern.
            self._links = TemporaryDirectory()
            Path(source := f"{self._links.name}/model").symlink_to(path)
        try:
            import vllm

            self._vllm = vllm
            if not on_gpu:
                _keep_to_gloo()
            self._llm = vllm.LLM(
                source,
                trust_remote_code=trust_remote_code,
                # Some folders also hold the model in Mistral's format, whose weights have other names.
                config_format="hf",
                generation_config="vllm",
                dtype=str(settings.dtype).removeprefix("torch."),
                distributed_executor_backend="external_launcher",
                tensor_parallel_size=settings.tensor_parallel,
                gpu_memory_utilization=settings.memory_share,
                enable_sleep_mode=settings.sleeps and on_gpu,
                **(options | dict(settings.options) | role),
            )
        except Exception as error:  # vLLM refuses a model or a setting with many kinds of error.
            cause = " ".join(str(error).split())[:600]
            raise WorkerError(
                f"vLLM cannot start on {path}: {type(error).__name__}: {cause}\nCheck the keys under "
                f"{settings.section}, or set {settings.section}.name=torch."
            ) from error
        if on_gpu:
            # vLLM leaves one, and the training worker here may run AdamW on the CPU.
            torch.set_num_threads(threads)

    def sleep(self, *, keep_weights: bool) -> None:
        """Kept weights wait in the host's memory."""
        self._llm.sleep(level=1 if keep_weights else 2)
        self._exclude_sleeping_memory()

    def wake(self, *parts: str) -> None:
        """`weights`, `kv_cache`, or with neither, both."""
        # vLLM takes memory from the driver, and cannot use what torch holds in reserve.
        torch.cuda.empty_cache()
        try:
            self._llm.wake_up(tags=list(parts) or None)
        except RuntimeError as error:
            raise WorkerError(
                f"vLLM cannot wake, most often for lack of memory beside training: {error}\nLower "
                f"{self._section}.gpu_memory_utilization, or turn on the actor's "
                "fsdp_config.optimizer_offload and param_offload."
            ) from error
        self._exclude_sleeping_memory()

    def load_weights(self, weights: Weights) -> None:
        """By their names in a checkpoint. vLLM fuses them, and keeps this rank's slice."""
        (missing,) = self._llm.collective_rpc(_reload, args=(weights,))
        if missing:
            raise RuntimeError(
                f"vLLM got no values for {len(missing)} of its tensors, such as {min(missing)}"
            )
        if self._llm.llm_engine.model_config.is_multimodal_model:
            self._llm.llm_engine.reset_encoder_cache()
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which holds results of the earlier weights")

    def submit(
        self,
        name: str,
        prompt: list[int],
        images: Sequence[tuple[str, Any]],
        options: dict[str, Any],
        *,
        streamed: bool,
    ) -> None:
        """Images have names. `options` are for `SamplingParams`. A streamed request reports each token."""
        kinds = self._vllm.sampling_params.RequestOutputKind
        params = self._vllm.SamplingParams(
            **options, output_kind=kinds.DELTA if streamed else kinds.FINAL_ONLY
        )
        engine = self._llm.llm_engine
        inputs: dict[str, Any] = {"type": "token", "prompt_token_ids": prompt}
        if images:
            names, pictures = map(list, zip(*images, strict=True))
            given = {"multi_modal_data": {"image": pictures}, "multi_modal_uuids": {"image": names}}
            (inputs,) = engine.renderer.render_cmpl([{"prompt_token_ids": prompt} | given])
        engine.add_request(name, inputs, params)

    def step(self) -> dict[str, tuple[list[int], Any]]:
        """Run one pass. Returns the prompt and a `CompletionOutput` of each request with new output."""
        if not self._llm.llm_engine.has_unfinished_requests():
            raise RuntimeError("vLLM has no request left, so waiting for one would never end")
        outputs = self._llm.llm_engine.step()
        return {output.request_id: (output.prompt_token_ids, output.outputs[0]) for output in outputs}

    def abort(self, names: list[str]) -> None:
        # Given several, vLLM frees them in an order that differs between the ranks of an engine.
        for name in names:
            self._llm.llm_engine.abort_request([name])

    def drain(self) -> None:
        """After aborts, with no request left. A pass may be under way, which holds blocks of the cache."""
        self._llm.llm_engine.step()

    @property
    def pools_last_token(self) -> bool:
        return self._llm.llm_engine.model_config.pooler_config.seq_pooling_type == "LAST"

    def classify(self, inputs: Sequence[list[int]]) -> list[list[float]]:
        """Return the raw logit of each label."""
        return [output.probs for output in self._pool(self._llm.classify, inputs)]

    def score_last_tokens(self, inputs: Sequence[list[int]]) -> list[float]:
        """For a model that scores every token."""
        outputs = self._pool(self._llm.encode, inputs, pooling_task="token_classify")
        return [output.data[-1].item() for output in outputs]

    def _pool(self, method: Any, inputs: Sequence[list[int]], **options: Any) -> list[Any]:
        prompts = [{"prompt_token_ids": ids} for ids in inputs]
        params = self._vllm.PoolingParams(use_activation=False)
        return [item.outputs for item in method(prompts, pooling_params=params, use_tqdm=False, **options)]

    def _exclude_sleeping_memory(self) -> None:
        if self._on_gpu:
            from vllm.device_allocator.cumem import CuMemAllocator

            allocations = CuMemAllocator.get_instance().pointer_to_data
            gpu_peaks.exclude({address for address, state in allocations.items() if state.is_asleep})


def _lacks(pattern: str, record: logging.LogRecord) -> bool:
    return not re.search(pattern, record.getMessage())


def _cache_on_this_node() -> Path:
    """vLLM's default is under the home folder, where all nodes and jobs would write the same files.

    It moves torch's cache there too. Both hold code, so nobody else may be able to write to the folder.
    """
    folder = Path(gettempdir()) / f"cohort-vllm-{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise WorkerError(
            f"Others can write to vLLM's cache {folder}. Set VLLM_CACHE_ROOT to another folder."
        )
    return folder


def _keep_to_gloo() -> None:
    """With AVX-512, ranks would share memory under one name for all engines on a machine."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    communicator: Any = CpuCommunicator
    communicator._all_group_ranks_share_shm_group_name = lambda _: False


def _reload(worker: Any, weights: Weights) -> set[str]:
    """Return the names that were not loaded, of which vLLM's own `reload_weights` only warns."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

    model = worker.get_model()
    with set_current_vllm_config(worker.vllm_config), torch.no_grad():
        initialize_layerwise_reload(model)
        # Only now is the model without what vLLM derives after loading, as for latent attention.
        wanted = {name for name, _ in model.named_parameters()}
        if worker.model_config.quantization:
            # vLLM derives the others, such as scales, as it quantizes.
            wanted = {name for name in wanted if name.endswith(("weight", "bias"))}
        loaded = model.load_weights(iter(weights))
        stale = _passed_over(model)
        finalize_layerwise_reload(model, worker.model_config)
        for module in model.modules():
            _pack_for_a_cpu(module)
    return (wanted & stale) | (set() if loaded is None else wanted - set(loaded))


def _passed_over(model: Any) -> set[str]:
    """The weights of layers that a reload has not reached. A model may report them as loaded all the same."""
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

    return {
        name
        for owner, layer in model.named_modules()
        if get_layerwise_info(layer).can_load() and not get_layerwise_info(layer).load_numel
        for name, weight in layer.named_parameters(owner, recurse=False)
        if weight.is_meta
    }


def _pack_for_a_cpu(module: Any) -> None:
    """vLLM's CPU kernels read packed weights. A reload leaves a tied head's stale, and experts' unpacked."""
    method: Any = getattr(module, "quant_method", None)
    if type(module).__name__ == "ParallelLMHead" and hasattr(module, "cpu_linear"):
        method.process_weights_after_loading(module)
    experts: Any = getattr(getattr(method, "moe_kernel", None), "fused_experts", None)
    if type(experts).__name__.endswith("CPUUnquantizedExperts") and hasattr(module, "w13_weight"):
        experts.process_weights_after_loading(module)
