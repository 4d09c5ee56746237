"""Python runs this in each process of the tests, since the Makefile puts this folder on their path."""

import atexit
import gc
import os
import sys

# Full collections take a quarter of the time to import torch, transformers and vLLM, and free nothing.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
# The tests have more threads than the machine has cores, and one that spins keeps the others waiting.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@atexit.register
def _skip_the_last_collections():
    """With torch they take a second. Triton would report the frozen objects as leaks."""
    if "torch" in sys.modules and not sys.modules.get("triton"):
        gc.freeze()


if "FORK_SERVER" in os.environ:
    import fork_server

    fork_server.hand_over()
