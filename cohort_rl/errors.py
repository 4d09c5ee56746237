"""The exceptions of the Python API."""


class Error(Exception):
    """The base of all of Cohort's exceptions. The message names the cause and the remedy."""


class ConfigError(Error):
    """The settings cannot be used, by themselves or with this model, data or folder. Nothing was trained."""


class DataError(Error):
    """The data cannot be read, or a row is malformed."""


class RewardError(Error):
    """The reward cannot be loaded, or has failed on a response."""


class RunError(Error):
    """Anything else that ends a run early, such as a lack of memory or a scheduler's signal."""
