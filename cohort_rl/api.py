"""The functions of the Python API. Each does its work in a driver process: see `cohort_rl/driver.py`."""

from cohort_rl import driver
from cohort_rl.config import Config, Settings, overrides_of


def load_config(settings: Settings) -> Config:
    """Compose and validate settings, without loading a model or data.

    `settings` is a mapping of dotted keys, or a list of overrides as on the command line. The data keys may
    be left out. Warnings about keys are printed, and a key that cannot be used raises ConfigError.
    """
    overrides = overrides_of(settings)
    return Config(driver.call("load_config", **overrides._asdict()), overrides)
