"""Ray for tests: on loopback only, with no usage reports and no look-ups of cloud metadata."""

import os
import sys

from tests.cases import ROOT


def ray_environment(home):
    """Ray asks cloud metadata addresses about its cluster unless it finds this file in its home."""
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # By default its workers would get next to nothing of a busy machine.
        "RAY_worker_niceness": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }
