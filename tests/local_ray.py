"""Ray for tests: on loopback only, with no usage reports and no look-ups of cloud metadata."""

import os
import shutil
import sys
from pathlib import Path

from tests.cases import ROOT
from workers.native import library


def ray_environment(home):
    """Ray asks cloud metadata addresses about its cluster unless it finds this file in its home."""
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    _lend_kernels(home)
    return {
        "HOME": str(home),
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # By default its workers would get next to nothing of a busy machine.
        "RAY_worker_niceness": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        # Every process starts cold, unless `forking` is applied to this environment.
        "FORKED_PROGRAMS": "",
    }


def _lend_kernels(home):
    """In a new home, every worker would compile them again."""
    if (built := library.kernels().library) and (file := Path(built._name)).exists():
        kept = home / ".cache/cohort" / file.name
        # Writing over a library would crash a process that has it loaded.
        if not kept.exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, kept)
