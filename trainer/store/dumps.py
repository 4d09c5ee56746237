"""The format of dumps, and where a run's are. Nothing heavy is imported, as a report must start at once."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.base.json_lines import Line, read_lines
from trainer.base.secrets import scrub_tree

TRAINING, VALIDATION = "training", "validation"
KEYS = {TRAINING: "trainer.rollout_data_dir", VALIDATION: "trainer.validation_data_dir"}
# Where an evaluation keeps its dump, and the file that tells its folder from a run's.
SAMPLES, EVALUATION_MARK = "samples", ".evaluation"

# Whatever else a line holds is a part of the reward. New fields take the prefix, and rename no part.
_PREFIX = "cohort/"
COLUMNS = f"{_PREFIX}columns"
# What rescoring needs of an episode. In a batch with episodes, a single reply has null.
EPISODE = f"{_PREFIX}episode"
IMAGES = f"{_PREFIX}image_checksums"
IN_THOUGHT = f"{_PREFIX}in_thought"
PREFILL = f"{_PREFIX}prefill"
TOOLS = f"{_PREFIX}tools"
_FIELDS = frozenset(
    {
        *("input", "output", "gts", "score", "step", "uid", "data_source", "extra_info"),
        *("prompt_ids", "response_ids", "raw_prompt", "raw_output", "response_tokens", "response_ended"),
        *("reward_seed", "advantage", "old_score"),
    }
)
# These are fields only in a line that has `EPISODE`.
_EPISODE_FIELDS = ("messages", "sequences")


def is_field(name: str, line: Line) -> bool:
    return name in _FIELDS or name.startswith(_PREFIX) or (name in _EPISODE_FIELDS and EPISODE in line)


def image_fields(checksums: Sequence[int]) -> Line:
    return {IMAGES: [f"{checksum:08x}" for checksum in checksums]} if checksums else {}


def part_fields(parts: Mapping[str, Any], line: Line, secrets: list[str]) -> Line:
    named = {
        f"reward/{name}" if is_field(name, line) else name: parts[name] for name in parts if name != "score"
    }
    return scrub_tree(named, secrets)


def parts_of(line: Line) -> Line:
    return {name: value for name, value in line.items() if not is_field(name, line)}


def group_of(line: Line) -> str:
    """Return the group's id, or its prompt in a dump of an older verl, which has no `uid`."""
    return str(line.get("uid") or line.get("input"))


def groups_in(file: Path, is_valid: Callable[[Line], bool], gaps: list[str]) -> Iterator[list[Line]]:
    """Yield a dump's groups, in the order of their first lines.

    verl interleaves groups. A first pass finds where each ends, so that only those still open take memory.
    """
    ends = {hash(group_of(line)): place for place, line in enumerate(read_lines(file, is_valid, []))}
    open_groups: dict[str, list[Line]] = {}
    for place, line in enumerate(read_lines(file, is_valid, gaps)):
        open_groups.setdefault(group_of(line), []).append(line)
        while open_groups and ends.get(hash(first := next(iter(open_groups))), place + 1) <= place:
            yield open_groups.pop(first)
    yield from open_groups.values()


def length_of(line: Line) -> int | None:
    """Return the response's number of tokens, which verl's dumps do not record."""
    tokens, ids = line.get("response_tokens"), line.get("response_ids")
    return tokens if isinstance(tokens, int) else len(ids) if isinstance(ids, list) else None


def files_in(folder: Path) -> dict[int, Path]:
    """Return a folder's dumps by step, in order."""
    return dict(sorted((int(file.stem), file) for file in folder.glob("*.jsonl") if file.stem.isdecimal()))


def kind_of(file: Path) -> str:
    return TRAINING if "advantage" in next(read_lines(file, bool, []), {}) else VALIDATION


def folders_of(run: Path, config: Mapping[str, Any]) -> dict[str, Path | None]:
    """For each kind of dump that the run's flat config asks for, its folder if that can be found."""
    if (run / EVALUATION_MARK).exists():
        return {VALIDATION: run / SAMPLES}
    home = str(config.get("trainer.default_local_dir") or run)
    kinds = [VALIDATION] if config.get("trainer.val_only") else list(KEYS)
    return {
        kind: next(filter(os.path.isdir, _places(run.resolve(), Path(home), Path(str(path)))), None)
        for kind in kinds
        if (path := config.get(KEYS[kind]))
    }


def _places(run: Path, home: Path, dumps: Path) -> Iterator[Path]:
    """Yield where the dumps may be. The run knew its folder as `home`, and may have moved since."""
    if run.parent.name == "earlier_runs":
        # The configured place now holds a later run's.
        return
    if run.name == "val_only" != home.name:
        yield from (place / run.name for place in _places(run.parent, home, dumps))
        return
    home, dumps = (Path(os.path.expanduser(path)) for path in (home, dumps))  # noqa: PTH111
    comparable = home.is_absolute() == dumps.is_absolute()
    moved_along = [Path(os.path.normpath(run / os.path.relpath(dumps, home)))] if comparable else []
    if comparable and dumps.is_relative_to(home):
        yield from moved_along
    elif dumps.is_absolute():
        yield from (dumps, *moved_along)
    else:
        yield from (*moved_along, dumps, *(parent / dumps for parent in run.parents))
