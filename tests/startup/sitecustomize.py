"""Python runs this in each process of the tests, since the Makefile puts this folder on their path."""

import gc
import os

# Full collections take a quarter of the time to import torch, transformers and vLLM, and free nothing.
gc.set_threshold(*gc.get_threshold()[:2], 1000)

if "FORK_SERVER" in os.environ:
    import fork_server

    fork_server.hand_over()
