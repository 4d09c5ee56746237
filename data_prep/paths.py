"""The one rule for a path that a user gives, to any command."""

import re
from pathlib import Path

from data_prep.errors import DataError

# pathlib turns s3://bucket into s3:/bucket.
_URL = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]+):/")


def local_path(path: str | Path) -> Path:
    """Expand `~`, and refuse a URL, which would otherwise pass for a folder called `s3:`."""
    if url := _URL.match(str(path)):
        # The rest of it may hold a credential.
        raise DataError(
            f"{url[1]}://... is a URL, but only local paths are read and written. Mount the storage, or use "
            "a local path and copy the files."
        )
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise DataError(f"{path} names a home folder that does not exist. Write ~/ for your own.") from None
