"""A GRPO step on Qwen3-1.7B's shape: Cohort's, and the baselines' on the same work."""

import gc
import statistics
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from benchmarks.gpu.models import ADAMW, Bench, Cohort, DoesNotApply
from benchmarks.support import trl_run
from benchmarks.support.batches import generate, random_batch, without_sharing
from benchmarks.support.workloads import Workload, word_tokenizer
from workers.model import flops
from workers.model.layers.compiling import compile_blocks
from workers.packing import GroupShape, TokenBudget
from workers.records import Batch
from workers.requests import SamplingParams
from workers.runtime.usage import usage_of
from workers.training.optimizer import Optimizer

_WORK, _TINY_WORK = Workload(8, 8, 2048, 512, dtype="bfloat16"), Workload(2, 4, 24, 6, dtype="bfloat16")
# A pass holds one whole group, or three sequences. Without checkpointing a token keeps about 3.8 MB, so
# beside 31 GB of weights and AdamW a second group does not fit in 80 GB.
_MICRO_BATCH_SIZE = 3
# The optimizer does all its work, and every timed update sees the same weights.
_LR = 0.0
_PROFILED_TOKENS, _KERNELS_SHOWN = 32, 15


class Speed:
    """Each public method is a task. An update runs on fixed random tokens, so gradients can be compared."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self._work = bench, _TINY_WORK if bench.tiny else _WORK
        self._budget = TokenBudget(
            tokens=_MICRO_BATCH_SIZE * (self._work.prompt_tokens + self._work.response_tokens)
        )

    def cohort(self) -> dict[str, Any]:
        return self._fitting(self._time_cohort)

    def without_sharing(self) -> dict[str, Any]:
        return self._fitting(self._time_without_sharing)

    def compiled(self) -> dict[str, Any]:
        return self._fitting(lambda checkpointing: self._time_cohort(checkpointing, compiles=True))

    def trl(self) -> dict[str, Any]:
        try:
            from trl import GRPOTrainer  # noqa: F401
        except (ImportError, RuntimeError) as error:  # Its lazy imports raise the second.
            raise DoesNotApply(f"TRL does not import: {error}") from None
        return self._fitting(self._time_trl)

    def transformers(self) -> dict[str, Any]:
        return self._fitting(self._time_transformers)

    def profile(self) -> dict[str, Any]:
        return self._fitting(self._profile)

    def _fitting(self, task: Callable[[bool], dict[str, Any]]) -> dict[str, Any]:
        """Gradient checkpointing costs a third more, so it is on only if the memory runs out without it."""
        try:
            return task(False) | {"gradient_checkpointing": False}
        except torch.OutOfMemoryError:
            pass
        # Only out here have the traceback's frames let go of their tensors.
        gc.collect()
        torch.cuda.empty_cache()
        return task(True) | {"gradient_checkpointing": True}

    def _batch(self, model: Any) -> Batch:
        return random_batch(model.config.vocab_size, self._work.shapes)

    def _start(self, checkpointing: bool, compiles: bool = False) -> tuple[Cohort, Batch]:
        cohort = Cohort(self._bench.model("qwen3", torch.float32))
        if compiles:
            compile_blocks(cohort.policy.blocks())
        if checkpointing:
            cohort.policy.enable_gradient_checkpointing()
        return cohort, self._batch(cohort.policy.model)

    def _generate(self, cohort: Cohort, batch: Batch, length: int) -> None:
        generate(
            cohort.engine(self._work.responses), batch, SamplingParams(self._work.n, length, ignore_eos=True)
        )

    def _update(self, cohort: Cohort, batch: Batch) -> float:
        cohort.backward(batch, self._budget)
        return cohort.optimizer.step(_LR)

    def _time(
        self, rollout: Callable[[], object] | None, update: Callable[[], float], repeats: int
    ) -> dict[str, Any]:
        """Medians, after one step to warm up. The phases take turns, as in a run."""
        self._reset_peak()
        phases = {name: work for name, work in (("generate_s", rollout), ("update_s", update)) if work}
        seconds, returned = {name: list[float]() for name in phases}, {}
        for _ in range(repeats + 1):
            for name, work in phases.items():
                self._bench.wait()
                start = time.perf_counter()
                returned[name] = work()
                self._bench.wait()
                seconds[name].append(time.perf_counter() - start)
        timings = {name: statistics.median(times[1:]) for name, times in seconds.items()}
        step = {"step_s": sum(timings.values())} if rollout else {}
        return step | timings | {"gradient_norm": returned["update_s"], "peak_gib": self._peak_gib()}

    def _reset_peak(self) -> None:
        if self._bench.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def _peak_gib(self) -> float | None:
        return torch.cuda.max_memory_allocated() / 2**30 if self._bench.device.type == "cuda" else None

    def _time_cohort(self, checkpointing: bool, compiles: bool = False) -> dict[str, Any]:
        cohort, batch = self._start(checkpointing, compiles)
        timings = self._time(
            lambda: self._generate(cohort, batch, self._work.response_tokens),
            lambda: self._update(cohort, batch),
            repeats=2,
        )
        costs = flops.costs_of(cohort.policy.model)
        lengths = [GroupShape.of(group) for group in batch.groups]
        rate = (flops.forward(costs, lengths) + flops.backward(costs, lengths)) / timings["update_s"]
        peak = usage_of(self._bench.device).peak_rates.get(torch.bfloat16)
        return timings | {
            "update_tflops": rate / 1e12,
            "share_of_peak": rate / peak if peak else None,
            "workload": asdict(self._work),
        }

    def _time_without_sharing(self, checkpointing: bool) -> dict[str, Any]:
        cohort, batch = self._start(checkpointing)
        apart = without_sharing(batch)
        return self._time(None, lambda: self._update(cohort, apart), repeats=2)

    def _time_transformers(self, checkpointing: bool) -> dict[str, Any]:
        """Cohort's precision, optimizer and tokens a pass, with `generate` and padded batches."""
        work, device, model = self._work, self._bench.device, self._bench.model("qwen3", torch.float32)
        optimizer, batch = Optimizer(model, ADAMW, torch.bfloat16), self._batch(model)
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        groups = without_sharing(batch).groups
        rows = torch.tensor(
            [[*group.prompt_ids, *group.responses[0].token_ids] for group in groups], device=device
        )
        assert batch.advantages is not None
        advantages = batch.pad(batch.advantages).to(device)

        def update() -> float:
            model.train()
            for ids, weights in zip(
                rows.split(_MICRO_BATCH_SIZE), advantages.split(_MICRO_BATCH_SIZE), strict=True
            ):
                logits = model(ids[:, :-1], use_cache=False, logits_to_keep=work.response_tokens).logits
                logprobs = (
                    logits.float().log_softmax(-1).gather(-1, ids[:, work.prompt_tokens :, None])[..., 0]
                )
                (-(weights * logprobs).sum() / advantages.numel()).backward()
            return optimizer.step(_LR)

        def rollout() -> None:
            prompts = rows[:, : work.prompt_tokens]
            lengths = {"min_new_tokens": work.response_tokens, "max_new_tokens": work.response_tokens}
            mask = torch.ones_like(prompts)
            model.eval().generate(
                prompts, attention_mask=mask, do_sample=True, top_k=0, pad_token_id=0, **lengths
            )

        return self._time(rollout, update, repeats=1)

    def _time_trl(self, checkpointing: bool) -> dict[str, Any]:
        """It keeps no float32 weights here. That favours it, and leaves room for its cache."""
        work, model = self._work, self._bench.model("qwen3", torch.bfloat16)
        tokenizer = word_tokenizer(model.config.vocab_size)
        prompts = [
            " ".join(tokenizer.convert_ids_to_tokens(group.prompt_ids)) for group in self._batch(model).groups
        ]
        settings = trl_run.TrlSettings(micro_batch=4, gradient_checkpointing=checkpointing)
        self._reset_peak()
        with TemporaryDirectory() as folder:
            _, second, third = trl_run.train(
                model, tokenizer, prompts * 3, work, settings, Path(folder), _score
            )
        if set(second["lengths"] + third["lengths"]) != {work.response_tokens}:
            raise RuntimeError("TRL trained on fewer tokens than the workload asks for")
        return {
            "step_s": third["scored_at"] - second["scored_at"],
            "generate_s": third["phases_s"]["gen"],
            "update_s": second["phases_s"]["update_actor"],
            "peak_gib": self._peak_gib(),
        }

    def _profile(self, checkpointing: bool) -> dict[str, Any]:
        """Of a few tokens' generation only, since every kernel call has to be read back."""
        cohort, batch = self._start(checkpointing)
        length = min(_PROFILED_TOKENS, self._work.response_tokens)
        return {
            "update_kernels": self._top_kernels(lambda: self._update(cohort, batch)),
            f"generate_{length}_tokens_kernels": self._top_kernels(
                lambda: self._generate(cohort, batch, length)
            ),
        }

    def _top_kernels(self, work: Callable[[], object]) -> list[str]:
        on_gpu = self._bench.device.type == "cuda"
        work()
        with torch.profiler.profile(
            activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]
        ) as trace:
            work()
            self._bench.wait()
        kernels = [
            (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event.count, event.key)
            for event in trace.key_averages()
        ]
        top = sorted(kernels, reverse=True)[:_KERNELS_SHOWN]
        return [f"{micros / 1e3:8.1f} ms {count:6d} x {name[:120]}" for micros, count, name in top]


def _score(response: str) -> float:
    return zlib.crc32(response.encode()) / 2**32
