"""The exceptions of the Python API."""


class Error(Exception):
    """The base of all of Cohort's exceptions. The message names the cause and the remedy."""


class ConfigError(Error):
    """A key, the model or the run folder cannot be used as given. Nothing has been trained."""


class DataError(Error):
    """A file or a row cannot be used."""


class RewardError(Error):
    """The reward cannot be loaded, or has failed on a response."""


class RunError(Error):
    """Anything else that ends a run early, such as a lack of memory or a scheduler's signal."""
