"""Writes that fail part of the way, as on a full disk."""

import resource
from contextlib import contextmanager


@contextmanager
def files_limited_to(size):
    """A write beyond the size fails with "File too large"."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
