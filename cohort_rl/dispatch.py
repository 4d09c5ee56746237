"""Choose the command, and run it from Cohort's packages."""

import difflib
import importlib
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from cohort_rl.commands import COMMANDS, OVERVIEW, PREP, PREP_OVERVIEW, PREPROCESSORS, Command

_HELP = {"-h", "--help"}
_USAGE_ERROR = 2  # argparse's exit status


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    cohort = "python -m cohort_rl" if Path(sys.argv[0]).match("cohort_rl/__main__.py") else "cohort"
    if words[:1] == ["--version"]:
        return _show_version()
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    typed, commands, overview = cohort, COMMANDS, OVERVIEW
    summaries = _summaries(COMMANDS) | {"prep": PREP}
    if words[:1] == ["prep"]:
        typed, commands, overview = f"{cohort} {words.pop(0)}", PREPROCESSORS, PREP_OVERVIEW
        summaries = _summaries(PREPROCESSORS)

    if not words or words[0] in _HELP:
        choices = "\n".join(f"  {name:13}{summary}" for name, summary in summaries.items())
        print(overview.format(cohort=cohort, choices=choices), file=sys.stdout if words else sys.stderr)
        return 0 if words else _USAGE_ERROR
    name, *rest = words
    if name not in commands:
        print(f"Error: {_unknown(typed, name, list(summaries))}", file=sys.stderr)
        return _USAGE_ERROR
    command = commands[name]
    if _HELP.isdisjoint(rest) or not command.help:
        return _run(command.module, f"{typed} {name}", rest)
    if not command.help.startswith("usage:"):
        with suppress(SystemExit):
            _run(command.module, f"{typed} {name}", ["--help"])
        print()
    print(command.help.format(cohort=cohort))
    return 0


def _summaries(commands: Mapping[str, Command]) -> dict[str, str]:
    return {name: command.summary for name, command in commands.items()}


def _unknown(typed: str, word: str, names: list[str]) -> str:
    choices = f"one of {', '.join(names)}"
    # A key's value may be a secret.
    if "=" in word or word.startswith("-"):
        return f"`{typed}` takes {choices} before any key or flag."
    close = difflib.get_close_matches(word.lower(), names, n=1)
    nearest = f" The nearest is `{typed} {close[0]}`." if close else ""
    return f"`{typed}` has no {word!r}.{nearest} It takes {choices}."


def _show_version() -> int:
    from importlib import metadata

    try:
        print(f"cohort {metadata.version('cohort-rl')}")
    except metadata.PackageNotFoundError:
        print("Error: cohort-rl is not installed, so it has no version. Run pip install.", file=sys.stderr)
        return 1
    return 0


def _run(module: str, typed: str, arguments: list[str]) -> int:
    # The trainer beside this package, whatever the search path would find. It brings the other packages.
    root = str(Path(__file__).resolve().parents[1])
    sys.path.insert(0, root)
    try:
        importlib.import_module("trainer")
    finally:
        sys.path.remove(root)
    # Usage and error messages take the program's name from here.
    original, sys.argv = sys.argv, [typed, *arguments]
    try:
        return importlib.import_module(module).main(arguments) or 0
    except KeyboardInterrupt:
        return 130
    finally:
        sys.argv = original
