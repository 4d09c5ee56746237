"""What the page's scripts are given about each run. Names go in pairs, since they may be any text."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from trainer.config.keys import defaults, flatten, shown
from trainer.report import correlation
from trainer.report.responses import Responses, read_responses, size_of
from trainer.report.runs import Run
from trainer.store.dump_scores import mismatch
from trainer.store.dumps import KEYS
from trainer.store.run_folder import Curve

# These differ between any two runs, and decide nothing.
_PLACES = {*KEYS.values(), "trainer.default_local_dir", "trainer.experiment_name"}
# Curves get as much room as responses.
_BYTES_PER_POINT = 12
_FEWEST_POINTS = 200
_MOST_GAPS = 8


def read_all_responses(runs: Sequence[Run], room: int) -> list[dict[str, Responses]]:
    """Read each run's dumps, by kind. The smallest go first, and leave their spare room to the others."""
    by_run: list[dict[str, Responses]] = [{} for _ in runs]
    sets = sorted(
        (size_of(files), index, kind)
        for index, run in enumerate(runs)
        for kind, files in run.dump_files.items()
    )
    for done, (_, index, kind) in enumerate(sets):
        run = runs[index]
        files, all_logged = run.dump_files[kind], not run.gaps
        by_run[index][kind] = responses = read_responses(kind, files, room // (len(sets) - done), run.gaps)
        room -= sum(map(len, responses.groups))
        if gap := mismatch(kind, files, responses.scores, run.curves, all_logged=all_logged):
            run.gaps.append(gap)
        run.curves |= {f"dumps/{kind}/{name}": curve for name, curve in responses.curves.items()}
    return by_run


def left_out(kind: str, responses: Responses) -> str | None:
    kept, some_steps = len(responses.groups), responses.steps_read < responses.steps
    if kept == responses.groups_read and not some_steps:
        return None
    steps = f" in {responses.steps_read:,} of {responses.steps:,} steps" if some_steps else ""
    but = f", except {responses.kept_for_score:,} that scored highest" if responses.kept_for_score else ""
    return (
        f"The page holds {kept:,} of the {responses.groups_read:,} {kind} groups{steps}, chosen regardless "
        f"of score{but}. Raise --max-mb for more."
    )


def content(runs: Sequence[Run], responses: Sequence[dict[str, Responses]], room: int) -> dict[str, Any]:
    lengths = [len(curve) for run in runs for curve in run.curves.values()]
    points = max(lengths, default=0)
    while (
        points > _FEWEST_POINTS and sum(min(length, points) for length in lengths) * _BYTES_PER_POINT > room
    ):
        points = max(_FEWEST_POINTS, points // 2)
    settings = [_settings(run) for run in runs]
    known = list(filter(None, settings))
    keys = dict.fromkeys(key for config in known for key in config if key not in _PLACES)
    return {
        "differing": [key for key in keys if _differs(key, [config.get(key) for config in known])],
        "thinnedTo": points if points < max(lengths, default=0) else None,
        "runs": [
            {
                "name": run.name,
                "folder": str(run.folder),
                "status": run.status,
                "lastStep": run.last_step,
                "gaps": gaps_of(run),
                "warnings": run.warnings,
                "config": [[key, text, _is_changed(key, text)] for key, text in config.items()],
                "curves": [[name, _curve(curve, points)] for name, curve in run.curves.items()],
                "dumps": [[kind, left_out(kind, dumped[kind])] for kind in KEYS if kind in dumped],
                "correlations": {kind: correlation.summary(dumped[kind].covariations) for kind in dumped},
            }
            for run, config, dumped in zip(runs, settings, responses, strict=True)
        ],
    }


def gaps_of(run: Run) -> list[str]:
    more = len(run.gaps) - _MOST_GAPS
    return run.gaps[:_MOST_GAPS] + ([f"There are {more:,} more such gaps."] if more > 0 else [])


def _settings(run: Run) -> dict[str, str]:
    """Free-form sections are taken apart too, so that a sweep over one of their keys shows that key."""
    flat: dict[str, str] = {}
    for key, value in run.config.items():
        inner = flatten(value, ".") if isinstance(value, dict) and value else {"": value}
        flat |= {f"{key}{name}": _shown(item) for name, item in inner.items()}
    return flat


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict) else shown(value)


def _differs(key: str, values: list[str | None]) -> bool:
    """A rescoring records few keys. To lack one is a difference only in a free-form section."""
    given = {value for value in values if value is not None}
    is_free_form = key not in defaults() and any(_is_changed(key, value) for value in given)
    return len(given) > 1 or (None in values and is_free_form)


def _is_changed(key: str, text: str) -> bool:
    """A default that is worked out, from other keys or the machine, cannot be compared."""
    # A reward source has the defaults of the short form.
    default = _shown(defaults().get(re.sub(r"^reward\.sources\.[^.]+\.", "reward.", key)))
    try:
        return float(text) != float(default)
    except ValueError:
        return text != default and default != "auto" and "${" not in default


def _curve(curve: Curve, points: int) -> dict[str, Any]:
    finite = {step: value for step in sorted(curve) if (value := curve[step]) is not None}
    steps = sorted(curve)
    if len(steps) > points:
        # The extremes of each chunk, so that no spike is lost.
        known, size = list(finite), math.ceil(2 * len(steps) / (points - 4))
        chunks = (known[start : start + size] for start in range(0, len(known), size))
        extremes = (pick(chunk, key=finite.__getitem__) for chunk in chunks for pick in (min, max))
        steps = sorted({steps[0], steps[-1], *known[:1], *known[-1:], *extremes})
    return {
        # The first alone stands for steps that follow each other.
        "steps": steps[:1] if steps[-1] - steps[0] == len(steps) - 1 else steps,
        "values": [float(f"{finite[step]:.6g}") if step in finite else None for step in steps],
        "count": len(finite),
        "notFinite": len(curve) - len(finite),
        "sum": sum(finite.values()),
    }
