"""What runs in the process that has the GPU: one task at a time, with any failure caught."""

import gc
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu.exactness import Checks
from benchmarks.gpu.models import Bench, DoesNotApply
from benchmarks.gpu.speed import Speed
from benchmarks.gpu.training.inputs import write_inputs

# A family's checks share its models and the true values.
_held: dict[str, Checks] = {}


def perform(device: str, tiny: bool, subject: str, task: str) -> dict[str, Any]:
    """`subject` is `machine`, `speed`, a family of models, or `inputs`, whose `task` is a folder."""
    bench = Bench(torch.device(device), tiny)
    try:
        if subject == "machine":
            return {"status": "done"} | _machine(bench)
        if subject == "inputs":
            write_inputs(Path(task), tiny)
            return {"status": "done"}
        if subject not in _held:
            _release()
        if subject == "speed":
            return {"status": "done"} | getattr(Speed(bench), task)()
        if subject not in _held:
            _held[subject] = Checks(bench, subject)
        result = getattr(_held[subject], task)()
        return {"status": "passed" if result.pop("passed") else "FAILED"} | result
    except DoesNotApply as reason:
        return {"status": "does not apply", "reason": str(reason)}
    except Exception as error:
        failure = {"reason": f"{type(error).__name__}: {error}"[:300], "traceback": traceback.format_exc()}
    return {"status": "ERROR", "process_is_sound": _recover(bench)} | failure


def _machine(bench: Bench) -> dict[str, Any]:
    if bench.device.type == "cuda" and not torch.cuda.is_available():
        raise DoesNotApply("torch sees no GPU. To try the program without one, pass --device cpu --tiny.")
    return {
        "device": torch.cuda.get_device_name() if bench.device.type == "cuda" else "CPU",
        "gpus": torch.cuda.device_count(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "flash_attn": find_spec("flash_attn") is not None,
    }


def _release() -> None:
    _held.clear()
    gc.collect()
    torch.cuda.empty_cache()


def _recover(bench: Bench) -> bool:
    """After a fault in a kernel or in a graph's capture, such calls fail for good."""
    try:
        _release()
        torch.rand(1, device=bench.device).item()
    except Exception:
        return False
    return True
