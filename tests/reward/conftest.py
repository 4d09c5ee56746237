import textwrap
from contextlib import ExitStack, closing

import pytest

from reward.functions.source import FunctionReward


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def load(tmp_path, cleanup):
    """Builds the source for a user's file with this text."""

    def load(source, *, batched=False, num_workers=1, timeout=60, section="reward", limit=64, **kwargs):
        file = tmp_path / "reward.py"
        file.write_text(textwrap.dedent(source))
        settings = {"batched": batched, "num_workers": num_workers, "timeout": timeout, "section": section}
        settings["max_concurrency"] = limit
        return cleanup.enter_context(closing(FunctionReward(str(file), "compute_score", kwargs, **settings)))

    return load
