"""The metrics of a batch that has episodes, under verl's and TRL's names where they have one."""

import statistics
from collections.abc import Sequence
from typing import get_args

from trainer.episodes.agent import Ending
from trainer.rollout.episodes.records import Episode
from workers.records import Response


def training_metrics(responses: Sequence[Response]) -> dict[str, float]:
    if not (summaries := [r.summary for r in responses if isinstance(r, Episode)]):
        return {}
    metrics = _turns("num_turns", responses) | _turns("training/num_turns", responses)
    metrics |= _spread("timing_s/agent_loop/generate_sequences", [s.generation_seconds for s in summaries])
    metrics |= _spread("timing_s/agent_loop/tool_calls", [s.tool_seconds for s in summaries])
    return metrics | _counts("", responses)


def validation_metrics(responses: Sequence[Response]) -> dict[str, float]:
    if not any(isinstance(response, Episode) for response in responses):
        return {}
    return _turns("val-aux/num_turns", responses) | _counts("val-aux/", responses)


def _turns(name: str, responses: Sequence[Response]) -> dict[str, float]:
    """As verl counts: the prompt, the turns, and what comes between two turns."""
    return _spread(name, [2 * len(response.turns) for response in responses])


def _counts(prefix: str, responses: Sequence[Response]) -> dict[str, float]:
    summaries = [response.summary for response in responses if isinstance(response, Episode)]
    calls = sum(summary.tool_calls for summary in summaries)
    metrics = {
        f"episodes/{ending}_ratio": statistics.fmean(summary.ending == ending for summary in summaries)
        for ending in get_args(Ending)
    }
    metrics |= {
        "tools/call_frequency": calls / len(summaries),
        "tools/failure_frequency": sum(summary.tool_errors for summary in summaries) / max(1, calls),
        "tools/malformed_frequency": statistics.fmean(summary.malformed_calls for summary in summaries),
    }
    return {prefix + name: value for name, value in metrics.items()}


def _spread(name: str, values: Sequence[float]) -> dict[str, float]:
    return {f"{name}/min": min(values), f"{name}/max": max(values), f"{name}/mean": statistics.fmean(values)}
