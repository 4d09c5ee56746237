"""Run a case's training in processes of its own, on loopback only, and leave none of them behind."""

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.gpu.training import observations
from benchmarks.gpu.training.cases import RESUMED_STEP, Case
from benchmarks.gpu.training.inputs import overrides_for
from benchmarks.gpu.training.verdicts import Run, judge
from benchmarks.support.measuring import ROOT

_LOCAL_ONLY = {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Without it, Ray listens on every address of the machine.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
_ON_A_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCH_COMPILE_DISABLE": "1",
    # Or Ray's workers would get next to nothing of a busy machine.
    "RAY_worker_niceness": "0",
}
_OBJECT_STORE_BYTES = 300 * 2**20
_POLL_SECONDS = 0.25
_LOG_LINES_SHOWN, _LOG_LINES_KEPT = 12, 200


class RunFailed(Exception):
    def __init__(self, status: str, reason: str, log: Path) -> None:
        lines = log.read_text(errors="replace").splitlines()
        self.result = {
            "status": status,
            "reason": reason,
            "last_lines": lines[-_LOG_LINES_SHOWN:],
            "traceback": "\n".join(lines[-_LOG_LINES_KEPT:]),
        }


def run_case(case: Case, inputs: Path, device: str, tiny: bool, seconds: float) -> dict[str, Any]:
    deadline, keys = time.monotonic() + seconds, overrides_for(case, inputs, device, tiny)
    on_ray = case.has_worker_processes and find_spec("ray") is not None
    if on_ray:
        keys["+ray_kwargs.ray_init.object_store_memory"] = _OBJECT_STORE_BYTES
    # Ray's sockets lie in this folder, and their paths must be short.
    with TemporaryDirectory(prefix="", dir="/tmp", ignore_cleanup_errors=True) as name:
        folder, resumed = Path(name), None
        environment = local_environment(folder, device)
        try:
            run = _train(keys, folder / "run", environment, deadline)
            if case.resumes:
                checkpoint = folder / "run" / f"global_step_{RESUMED_STEP}"
                keys |= {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": checkpoint}
                resumed = _train(keys, folder / "resumed", environment, deadline)
        except RunFailed as failure:
            return failure.result
    result = judge(case, device == "cuda", run, resumed)
    if case.has_worker_processes and not on_ray:
        result["skipped"].append("Ray: it is not installed, so the workers ran in plain processes")
    return result


def local_environment(home: Path, device: str) -> dict[str, str]:
    """Ray asks cloud metadata addresses about its cluster, unless its home has a file of this name."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Kernels that were compiled or downloaded earlier stay within reach.
    for name in (".cache", ".triton"):
        if (cache := Path.home() / name).is_dir():
            (home / name).symlink_to(cache)
    # With an address, the run would join somebody's cluster.
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    places = {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, sys.path)]),
        "PYTHONUNBUFFERED": "1",
    }
    return inherited | _LOCAL_ONLY | (_ON_A_CPU if device == "cpu" else {}) | places


def arguments_for(keys: Mapping[str, object], folder: Path) -> list[str]:
    return [f"{key}={value}" for key, value in {**keys, "trainer.default_local_dir": folder}.items()]


def read_run(folder: Path, observed: Path) -> Run:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return Run(list(lines), observations.read_observations(observed))


def _train(keys: Mapping[str, object], folder: Path, environment: dict[str, str], deadline: float) -> Run:
    log, observed = folder.with_suffix(".log"), folder.with_suffix(".jsonl")
    command = [sys.executable, "-m", "benchmarks.gpu.training.watched_run", *arguments_for(keys, folder)]
    status = run_and_clean_up(command, environment | {observations.VARIABLE: str(observed)}, log, deadline)
    if status is None:
        raise RunFailed("out of time", "it was stopped", log)
    if status:
        raise RunFailed("ERROR", f"the run ended with exit status {status}", log)
    return read_run(folder, observed)


def run_and_clean_up(
    command: Sequence[str], environment: Mapping[str, str], log: Path, deadline: float
) -> int | None:
    """Returns the exit status, or None at the deadline. Every process that the command started is ended."""
    import psutil

    with log.open("w") as output:
        process = psutil.Popen(command, env=environment, cwd=log.parent, stdout=output, stderr=output)
    # Some start sessions of their own, and an orphan can no longer be traced, so they are noted as they come.
    started = {process}

    def note_descendants() -> None:
        with suppress(psutil.NoSuchProcess):
            started.update(process.children(recursive=True))

    try:
        while (status := process.poll()) is None and time.monotonic() < deadline:
            note_descendants()
            time.sleep(_POLL_SECONDS)
        return status
    finally:
        note_descendants()
        for member in started:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        # The next case needs the GPU's memory.
        psutil.wait_procs(started, timeout=5)
