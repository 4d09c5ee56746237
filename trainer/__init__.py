"""Entry points, configuration and the training loop."""

import importlib
import sys
from pathlib import Path


def _import_own_packages() -> None:
    """`python -m` searches the working folder first, where a user may well have a reward.py."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    try:
        for name in ("data_prep", "reward", "workers"):
            importlib.import_module(name)
    finally:
        del sys.path[0]


_import_own_packages()
