"""Pack the wheels that the GPU check needs on a machine without a network: python -m benchmarks.gpu_wheels

Each of Cohort's dependencies is packed with all of its own that the target lacks, or else left out with a
reason. The versions are those of constraints.txt. The exit status is 1 if no training case could run.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu.wheels import requirements_of
from benchmarks.support.measuring import ROOT, at_least, parser_for

__all__ = ["main"]

_MIB = 2**20
# What a common image for PyTorch on CUDA has, of all that Cohort's dependencies need. It also has
# typing-extensions, but pydantic tends to need a newer one.
USUALLY_INSTALLED = (
    "torch transformers accelerate attrs click filelock httpx jinja2 msgpack numpy packaging peft pillow "
    "protobuf psutil pyarrow pyyaml requests safetensors tqdm"
)
_NOT_NEEDED = dict.fromkeys(
    ("datasets", "hydra-submitit-launcher", "jsonschema", "plotly", "referencing", "tensorboard", "wandb"),
    "the check's runs do not import it",
)
# They come last, in this order, since only some cases need them.
_OPTIONAL = {"peft": "the LoRA cases are skipped", "ray": "FSDP2 is checked in plain processes"}

Download = Callable[[Requirement], Path]


class Unavailable(Exception):
    """The reason why a package cannot be packed."""


@dataclass(frozen=True)
class Target:
    python: str
    # The processor, and the minor version of glibc.
    machine: str
    glibc: int

    @property
    def markers(self) -> dict[str, str]:
        return {
            "python_version": self.python,
            "python_full_version": f"{self.python}.0",
            "platform_machine": self.machine,
            "platform_system": "Linux",
            "sys_platform": "linux",
            "os_name": "posix",
        }

    @property
    def pip_options(self) -> list[str]:
        """pip takes a platform literally, so every older glibc is named too."""
        platforms = [f"manylinux_2_{minor}" for minor in range(self.glibc, 16, -1)] + ["manylinux2014"]
        options = [f"--python-version={self.python}", "--implementation=cp", "--only-binary=:all:"]
        return options + [f"--platform={platform}_{self.machine}" for platform in platforms]


@dataclass
class Selection:
    wheels: dict[str, Path] = field(default_factory=dict)
    # Reasons, by the name of the package.
    left_out: dict[str, str] = field(default_factory=dict)
    lacks_essentials: bool = False


def select_wheels(
    dependencies: Sequence[Requirement], installed: Collection[str], room: int, target: Target, get: Download
) -> Selection:
    """`room` is in bytes. `installed` has canonical names, and their requirements count as met."""
    selection = Selection()
    for dependency in sorted(dependencies, key=lambda own: canonicalize_name(own.name) in _OPTIONAL):
        name = canonicalize_name(dependency.name)
        if name in installed or name in _NOT_NEEDED:
            selection.left_out[name] = _NOT_NEEDED.get(name, "the target has it")
            continue
        try:
            wheels = _with_requirements(dependency, {*installed, *selection.wheels}, target, get)
            if (size := _size(wheels)) > (left := room - _size(selection.wheels)):
                raise Unavailable(f"it takes {size / _MIB:.1f} MiB, and {left / _MIB:.1f} are left")
            selection.wheels |= wheels
        except Unavailable as reason:
            selection.left_out[name] = f"{reason}. Without it, {_OPTIONAL.get(name, 'no training case runs')}"
            selection.lacks_essentials |= name not in _OPTIONAL
    return selection


def _size(wheels: Mapping[str, Path]) -> int:
    return sum(wheel.stat().st_size for wheel in wheels.values())


def _with_requirements(root: Requirement, met: set[str], target: Target, get: Download) -> dict[str, Path]:
    wheels, waiting = dict[str, Path](), [root]
    while waiting:
        requirement = waiting.pop(0)
        if (name := canonicalize_name(requirement.name)) in met or name in wheels:
            continue
        wheels[name] = get(requirement)
        environments = [target.markers | {"extra": extra} for extra in ("", *requirement.extras)]
        for needed in requirements_of(wheels[name]):
            if not needed.marker or any(map(needed.marker.evaluate, environments)):
                waiting.append(needed)
    return wheels


def _download(target: Target, scratch: str, requirement: Requirement) -> Path:
    """A package that is published only as source is built here, which serves if it is pure Python."""
    folder, wanted = Path(mkdtemp(dir=scratch)), f"{requirement.name}{requirement.specifier}"
    common = ["--quiet", "--no-deps", f"--constraint={ROOT / 'constraints.txt'}", wanted]
    for command, pattern in (
        (["download", f"--dest={folder}", *target.pip_options], "*.whl"),
        (["wheel", f"--wheel-dir={folder}"], "*-none-any.whl"),
    ):
        done = subprocess.run(
            [sys.executable, "-m", "pip", *command, *common], capture_output=True, text=True
        )
        if wheel := next(folder.glob(pattern), None):
            return wheel
    cause = done.stderr.strip().rpartition("\n")[2] if done.returncode else "it is not pure Python"
    raise Unavailable(f"pip finds no wheel of {wanted} for the target ({cause})")


def _tree_bytes() -> int:
    """The files that git does not ignore travel with the wheels."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=ROOT, capture_output=True, check=False).stdout.split(b"\0")
    return sum(file.stat().st_size for name in names if (file := ROOT / os.fsdecode(name)).is_file())


def main(arguments: Sequence[str] | None = None) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--output", type=Path, required=True, help="a folder, whose wheels are replaced")
    parser.add_argument("--python", default="3.12", help="the target's version (default 3.12)")
    parser.add_argument("--machine", default="x86_64", help="its processor (default x86_64)")
    parser.add_argument("--glibc", type=at_least(17), default=28, help="N of its glibc 2.N (default 28)")
    parser.add_argument(
        "--installed",
        nargs="+",
        default=USUALLY_INSTALLED.split(),
        metavar="NAME",
        help=f"the packages that it has, as names or lines of `pip freeze` (default: {USUALLY_INSTALLED})",
    )
    parser.add_argument("--mib", type=at_least(1), default=64, help="for wheels and source (default 64)")
    args = parser.parse_args(arguments)
    installed = {canonicalize_name(line.partition("==")[0]) for line in args.installed}
    if not installed >= {"torch", "transformers"}:
        parser.error("--installed must have torch and transformers, which are too large to pack")
    if args.output.exists() and not args.output.is_dir():
        parser.error(f"--output must name a folder, and {args.output} is a file")

    target, tree = Target(args.python, args.machine, args.glibc), _tree_bytes()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    dependencies, room = list(map(Requirement, project["dependencies"])), args.mib * _MIB - tree
    with TemporaryDirectory() as scratch:
        selection = select_wheels(dependencies, installed, room, target, partial(_download, target, scratch))
        args.output.mkdir(parents=True, exist_ok=True)
        for earlier in args.output.glob("*.whl"):
            earlier.unlink()
        for wheel in selection.wheels.values():
            shutil.copy(wheel, args.output)
            print(f"{wheel.stat().st_size / _MIB:6.2f} MiB  {wheel.name}")
        packed = _size(selection.wheels)
    left_out = selection.left_out | {"vllm": "it is too large. Its cases run where the target has it and Ray"}
    for reason in dict.fromkeys(left_out.values()):
        print(f"Left out {', '.join(name for name, why in left_out.items() if why == reason)}: {reason}.")
    print(
        f"{args.output} has {packed / _MIB:.1f} MiB and the source {tree / _MIB:.1f}, of {args.mib} in all."
    )
    return int(selection.lacks_essentials)


if __name__ == "__main__":
    raise SystemExit(main())
