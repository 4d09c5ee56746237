"""Space calls out evenly, so that they stay within a service's limits for a minute."""

import math
from time import monotonic

# A caller may look this much too late without losing its turns. It is also the longest burst.
_SLACK_SECONDS = 0.2


class Pacer:
    """Lets a call start every `interval` seconds. Use it from one thread at a time."""

    def __init__(self, interval: float) -> None:
        self._interval, self._next = interval, -math.inf

    def delay(self) -> float:
        """Return the seconds until the next call may start."""
        return max(0.0, self._next - monotonic())

    def count_call(self) -> None:
        self._next = max(self._next, monotonic() - _SLACK_SECONDS) + self._interval


def seconds_between_calls(max_rpm: float | None, max_tpm: float | None, tokens_per_call: int) -> float:
    return max(60 / (max_rpm or math.inf), 60 * tokens_per_call / (max_tpm or math.inf))
