"""Cohort's Python API, and the `cohort` command. The name is one that no file of a user's is likely to have.

Importing this loads only the standard library. See docs/python.md.
"""

from cohort_rl.api import EvalResult, TrainResult, evaluate, load_config, train
from cohort_rl.config import Config
from cohort_rl.dispatch import main
from cohort_rl.errors import ConfigError, DataError, Error, RewardError, RunError

__all__ = [
    "Config",
    "ConfigError",
    "DataError",
    "Error",
    "EvalResult",
    "RewardError",
    "RunError",
    "TrainResult",
    "evaluate",
    "load_config",
    "main",
    "train",
]
