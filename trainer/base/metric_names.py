"""Pick metrics by their names. It imports nothing heavy, as the console needs it at once."""

from collections.abc import Mapping

# The part of a validation score that says how far the response is from its teacher.
TEACHER_KL = "teacher_kl"


def core_means(metrics: Mapping[str, float]) -> dict[str, float]:
    """A validation's headline for each data source."""
    return {
        name: value for name, value in metrics.items() if name.startswith("val-core/") and "/mean@" in name
    }
