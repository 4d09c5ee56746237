"""Python runs this in each process of the tests, since the Makefile puts this folder on their path.

Full garbage collections take a quarter of the time to import torch, transformers and vLLM, and free nothing.
"""

import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
