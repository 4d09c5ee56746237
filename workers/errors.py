"""The error that workers raise for what a user can put right."""


class WorkerError(Exception):
    """A model cannot be loaded or run as configured. The message is shown without a traceback."""
