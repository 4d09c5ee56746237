"""Tell the official build of vLLM that it runs on an H100, and stand in for the part that would use it.

All of vLLM in front of its engine core stays real: the options, the configuration and the checks of requests.
"""

import ctypes
import importlib.util
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import MagicMock, create_autospec, patch

from benchmarks.rehearsal.checks import Failure

_NO_DEVICE = 100
_H100 = {
    "get_device_name": "NVIDIA H100 80GB HBM3",
    "get_device_total_memory": 80 * 2**30,
    "num_compute_units": 132,
    "device_count": 8,
    "is_integrated_gpu": False,
}


def import_vllm_on_h100() -> None:
    """Call this before anything else imports vLLM, which chooses its platform once."""
    package = importlib.util.find_spec("vllm")
    if not package or not package.origin:
        raise Failure("vLLM is not installed. `make rehearse` installs it in an environment of its own.")
    _load_stub_driver(Path(package.origin).parent)
    from vllm import platforms

    platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"
    platforms._current_platform = None
    from vllm.platforms.cuda import DeviceCapability, NonNvmlCudaPlatform

    for name, answer in (_H100 | {"get_device_capability": DeviceCapability(9, 0)}).items():
        setattr(NonNvmlCudaPlatform, name, MagicMock(return_value=answer))
    # Once for all checks: these take longer to import than a check takes.
    for name in ("vllm.entrypoints.llm", "vllm.model_executor.models.llama", "vllm.v1.worker.gpu_worker"):
        importlib.import_module(name)


def _load_stub_driver(package: Path) -> None:
    """vLLM's extensions link to NVIDIA's driver. This one always answers that there is no device."""
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", *package.rglob("*.so")], text=True)
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", symbols)))
    source = "".join(f"int {name}(void) {{ return {_NO_DEVICE}; }}\n" for name in names)
    with TemporaryDirectory() as folder:
        library = f"{folder}/libcuda.so.1"
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


@contextmanager
def without_engine_core() -> Iterator[Any]:
    """Yield a mock of the core of any engine that starts. It has that engine's `vllm_config`."""
    from vllm.v1.engine.core_client import EngineCoreClient, InprocClient

    # It refuses a call that the real class would not take.
    core = create_autospec(InprocClient, instance=True)
    core.engine_core = MagicMock()

    def make_client(*, vllm_config: Any, **_: Any) -> Any:
        core.vllm_config = vllm_config
        generates = vllm_config.model_config.runner_type == "generate"
        core.get_supported_tasks.return_value = ("generate",) if generates else ("classify", "token_classify")
        return core

    with (
        patch.object(EngineCoreClient, "make_client", make_client),
        patch("torch.cuda.current_device", return_value=0),
        # vLLM would inspect each model class in a new process, which knows nothing of the H100.
        patch("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function()),
        # Cohort reads torch's statistics of the device whenever vLLM sleeps or wakes.
        patch("workers.runtime.usage.GpuPeaks.exclude"),
    ):
        yield core
