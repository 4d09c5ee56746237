"""Make packed wheels importable for the length of a check, without changing the machine's environment."""

import os
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from email import message_from_bytes
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename


@contextmanager
def borrowed_wheels(folder: Path) -> Iterator[dict[str, Any]]:
    """Yields what was unpacked and what was not. The check hands `sys.path` on to its processes."""
    wanted, left_out = _choose(folder)
    with TemporaryDirectory() as site:
        if wanted:
            options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
            command = [sys.executable, "-m", "pip", "--isolated", "install", *options, "--target", site]
            quiet = {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
            done = subprocess.run([*command, *wanted], env=os.environ | quiet, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(f"Cannot unpack the wheels in {folder}:\n{done.stderr.strip()}")
        sys.path.insert(0, site)
        try:
            yield {
                "status": "done",
                "unpacked": ", ".join(wheel.name.partition("-")[0] for wheel in wanted) or "none",
                "left_out": left_out,
                "unmet_requirements": list(_unmet_requirements(site)),
            }
        finally:
            sys.path.remove(site)


def requirements_of(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        file = min((name for name in archive.namelist() if name.endswith(".dist-info/METADATA")), key=len)
        return list(map(Requirement, message_from_bytes(archive.read(file)).get_all("Requires-Dist", [])))


def _choose(folder: Path) -> tuple[list[Path], list[str]]:
    """The machine's own version of a package is used, unless it does not suit a wheel that is unpacked."""
    wanted, spare, foreign, supported = [], {}, [], set(sys_tags())
    for wheel in sorted(folder.glob("*.whl")):
        name, _, _, tags = parse_wheel_filename(wheel.name)
        if not tags & supported:
            foreign.append(f"{wheel.name}: it is for another Python or platform")
        elif _installed_version(name):
            spare[name] = wheel
        else:
            wanted.append(wheel)
    # The list grows meanwhile, so that the added wheels' requirements count too.
    for wheel in wanted:
        for requirement in filter(_is_unmet, requirements_of(wheel)):
            if replacement := spare.pop(canonicalize_name(requirement.name), None):
                wanted.append(replacement)
    present = [f"{spare[name].name}: this machine has {name} {_installed_version(name)}" for name in spare]
    return wanted, foreign + present


def _is_unmet(requirement: Requirement) -> bool:
    if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
        return False
    version = _installed_version(requirement.name)
    return not version or not requirement.specifier.contains(version, prereleases=True)


def _installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _unmet_requirements(site: str) -> Iterator[str]:
    for package in metadata.distributions(path=[site]):
        for requirement in filter(_is_unmet, map(Requirement, package.requires or ())):
            version = _installed_version(requirement.name)
            yield f"{package.name} needs {requirement}, and this machine has {version or 'none'}"
