"""The speeds that an H100 is to reach on the workload in `speed.py`."""

from typing import Any


def marks_of(speed: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """From the results of the speed tasks. Compiled layers count where they are faster."""

    def figure(task: str, name: str) -> float | None:
        return speed.get(task, {}).get(name)

    def ratio(slower: float | None, faster: float | None) -> float | None:
        return slower / faster if slower and faster else None

    best = min(("cohort", "compiled"), key=lambda task: figure(task, "update_s") or float("inf"))
    sharing = ratio(figure("without_sharing", "update_s"), figure("cohort", "update_s"))
    if figure("without_sharing", "gradient_checkpointing") != figure("cohort", "gradient_checkpointing"):
        sharing = None
    baseline = "trl" if figure("trl", "step_s") else "transformers"
    step = ratio(figure(baseline, "step_s"), figure(best, "step_s"))
    marks = {
        "sharing": (sharing, 2.5, "the update, times as fast as without sharing"),
        "share_of_peak": (
            figure(best, "share_of_peak"),
            0.35,
            f"the update's share of peak arithmetic ({best})",
        ),
        "step": (step, None, f"the step, times as fast as {baseline} ({best})"),
    }
    return {
        name: {
            "status": _status(value, needed),
            "what": what,
            "value": value,
            "needed": needed,
        }
        for name, (value, needed, what) in marks.items()
    }


def _status(value: float | None, needed: float | None) -> str:
    if value is None:
        return "not measured"
    if needed is None:
        return "has no mark"
    return "met" if value >= needed else "NOT MET"
