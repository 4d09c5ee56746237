"""Compile the kernels once for this kind of processor, keep them in the user's cache, and load them."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import warnings
from contextlib import suppress
from ctypes import CDLL, CFUNCTYPE, c_long, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from workers.errors import WorkerError

SWITCH = "COHORT_CPU_KERNELS"
DTYPES = (torch.float32, torch.bfloat16)
# Longer than any sequence, and within 32 bits.
NO_WINDOW = 2**30
_SOURCES = Path(__file__).with_name("src")
# Without -ffast-math, so that NaNs and the order of sums are kept.
_FLAGS = "-std=c++17 -O2 -mtune=haswell -ffp-contract=fast -fno-math-errno -fopenmp -fPIC -shared"
# By torch's name for the instructions that it may use here.
_TARGETS = {"AVX2": "-mavx2 -mfma -DWIDTH=8", "AVX512": "-mavx512f -mavx512dq -mavx512vl -mfma -DWIDTH=16"}
_SLOWER = "runs on torch's slower CPU kernels, not Cohort's"


class _Unavailable(Exception):
    pass


@dataclass(frozen=True)
class Kernels:
    library: CDLL | None
    why_missing: str = ""
    serves_bfloat16: bool = True
    # Whether bfloat16 matrix multiplications run on AMX.
    has_tiles: bool = False


@cache
def kernels() -> Kernels:
    if (switch := os.environ.get(SWITCH) or "1") not in ("0", "1"):
        raise WorkerError(f"{SWITCH} must be 0 or 1, not {switch!r}.")
    if switch == "0":
        return Kernels(None, f"{SWITCH}=0")
    if platform.system() != "Linux" or not (target := _TARGETS.get(torch.backends.cpu.get_cpu_capability())):
        return Kernels(None, "they need Linux and AVX2")
    extensions = bfloat16_extensions(target)
    try:
        return Kernels(load(f"{target} {extensions}"), has_tiles="HAS_TILES" in extensions)
    except _Unavailable as error:
        reason = str(error)
    # An old assembler lacks only the newer instructions.
    if extensions:
        with suppress(_Unavailable):
            plain = Kernels(load(target), reason, serves_bfloat16=False)
            warnings.warn(f"In bfloat16, this process {_SLOWER}: {reason}", stacklevel=1)
            return plain
    # The plan speaks only of the driver's machine.
    warnings.warn(f"This process {_SLOWER}: {reason}", stacklevel=1)
    return Kernels(None, reason)


@cache
def _cpu_flags() -> frozenset[str]:
    description = Path("/proc/cpuinfo")
    return frozenset(description.read_text().split() if description.exists() else ())


def bfloat16_extensions(target: str) -> str:
    """The flags for this processor's instructions in that precision."""
    if "avx512" not in target or "avx512_bf16" not in _cpu_flags():
        return ""
    has_tiles = "amx_bf16" in _cpu_flags() and _may_use_tiles()
    return "-DHAS_BFLOAT16 -DHAS_TILES" if has_tiles else "-DHAS_BFLOAT16"


def _may_use_tiles() -> bool:
    """Linux ends a process that uses AMX without asking. Where it refuses, torch has none either."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return CDLL(None).syscall(*map(c_long, (arch_prctl, request_permission, tile_data))) == 0


def serves_dtype(dtype: torch.dtype) -> bool:
    if dtype not in DTYPES or kernels().library is None:
        return False
    return dtype == torch.float32 or kernels().serves_bfloat16


def takes_tiles(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and kernels().has_tiles


def serves(*tensors: Tensor) -> bool:
    """Whether the kernels take these tensors. A sharded or a traced one has no memory for them to read."""
    plain, dtype = (Tensor, torch.nn.Parameter), tensors[0].dtype
    are_readable = all(t.is_cpu and t.dtype == dtype and type(t) in plain for t in tensors)
    return are_readable and serves_dtype(dtype)


def address(tensor: Tensor | None) -> int | None:
    """Return the address of a contiguous tensor, or null for None."""
    if tensor is None:
        return None
    if not tensor.is_contiguous():
        raise ValueError("A kernel was given a tensor that is not contiguous")
    return start_of(tensor)


def start_of(tensor: Tensor) -> int:
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError("A kernel was given a tensor whose memory has been freed")
    return tensor.data_ptr()


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    """For a `ctypes.Structure`."""
    return [(name, kind) for name in names.split()]


def call(name: str, *arguments: int | None) -> int:
    """Call a kernel. All take only addresses and whole numbers."""
    return getattr(kernels().library, name)(*map(c_void_p, arguments))


def call_for(dtype: torch.dtype, name: str, *arguments: int | None) -> None:
    """Call a kernel that exists once for each precision."""
    library = kernels().library
    assert library is not None
    pointer = c_void_p.in_dll(library, f"{name}_{str(dtype).removeprefix('torch.')}")
    CFUNCTYPE(None)(pointer.value or 0)(*map(c_void_p, arguments))


def load(target: str) -> CDLL:
    flags = [*_FLAGS.split(), *shlex.split(target)]
    sources = sorted([*_SOURCES.glob("*.cpp"), *_SOURCES.glob("*.h")])
    # Nodes that share a home folder may differ in their C library.
    described = [*flags, *platform.libc_ver(), *(source.read_text() for source in sources)]
    name = f"kernels-{hashlib.sha256(repr(described).encode()).hexdigest()[:20]}.so"
    try:
        return _cached(name, flags)
    except (OSError, RuntimeError, _Unavailable):
        # A home folder may be missing, full or read-only, or forbid running its files.
        with TemporaryDirectory() as folder:
            try:
                return CDLL(str(_compile(flags, Path(folder) / name)))
            except OSError as error:
                raise _Unavailable(f"they do not load: {error}") from error


def _cached(name: str, flags: list[str]) -> CDLL:
    file = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cohort" / name
    if file.exists():
        return CDLL(str(file))
    file.parent.mkdir(parents=True, exist_ok=True)
    # Other workers may be at the same work, and none may see half a file.
    with TemporaryDirectory(dir=file.parent) as folder:
        _compile(flags, Path(folder) / name).replace(file)
    return CDLL(str(file))


def _compile(flags: list[str], file: Path) -> Path:
    # GCC's OpenMP is torch's, while Clang's would start a second set of threads.
    compiler = os.environ.get("CXX") or ("g++" if shutil.which("g++") else "c++")
    arguments = [*flags, *map(str, sorted(_SOURCES.glob("*.cpp"))), "-o", str(file)]
    try:
        command = [*shlex.split(compiler), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except (OSError, ValueError):
        raise _Unavailable(f"there is no C++ compiler {compiler}; install g++, or name one in CXX") from None
    if done.returncode:
        lines = done.stderr.splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if "error" in line.lower()), lines[-1])
        raise _Unavailable(f"{compiler} cannot build them: {cause[-200:]}")
    return file
