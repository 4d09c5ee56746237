"""The script that a driver process runs, with the caller's search path as its arguments."""

import importlib
import sys
from pathlib import Path

if __name__ == "__main__":
    # The trainer beside this package, whatever that path would find. It brings the other packages.
    sys.path[:] = [str(Path(__file__).resolve().parents[1]), *sys.argv[1:]]
    importlib.import_module("trainer")
    del sys.path[0], sys.argv[1:]
    importlib.import_module("trainer.api.serving").serve()
