"""The errors that workers raise: for what a user can put right, and for a worker that is gone."""


class WorkerError(Exception):
    """A model cannot be loaded or run as configured. The message is shown without a traceback."""


class WorkerLost(WorkerError):
    """A worker died or hangs, or its device or its connection failed. New workers may do better."""

    # Whether the last whole step must not be saved, as it is not that of an unbroken run.
    rewinds = False


class DevicesMissing(WorkerError):
    """A node has left the cluster, and no other has room for its workers."""
