"""List the keys, with their defaults and meanings."""

import argparse
import signal
import sys
import textwrap
from collections.abc import Sequence

_WIDTH = 100


def main(arguments: Sequence[str]) -> int:
    command = sys.argv[0]
    parser = argparse.ArgumentParser(
        command,
        description=__doc__,
        epilog=f"examples:\n  {command} optim\n  {command} kl_loss",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "pattern",
        metavar="PATTERN",
        nargs="?",
        default="",
        help="text to find in the keys' names, or failing that in their meanings (default: all keys)",
    )
    pattern = parser.parse_args(arguments).pattern.lower()

    # The schema imports torch, which the help should not have to wait for.
    from trainer.config.keys import nearest
    from trainer.key_reference import cohort_keys, verl_keys

    entries = {key.name: (f"{key.name}={key.default}  ({key.kind})", key.meaning) for key in cohort_keys()}
    if pattern:
        entries |= {name: (f"{name}  (verl's)", meaning) for name, meaning in verl_keys().items()}
    matches = [entry for name, entry in entries.items() if pattern in name]
    matches = matches or [entry for entry in entries.values() if pattern in entry[1].lower()]
    if not matches:
        print(f"Error: No key matches. The nearest is {nearest(pattern, entries)[0]}.", file=sys.stderr)
        return 1
    try:
        for head, meaning in matches:
            text = textwrap.fill(meaning, _WIDTH, initial_indent="    ", subsequent_indent="    ")
            print(f"{head}\n{text}", flush=True)
    except BrokenPipeError:
        # The reader, such as head, has had enough. Python would try the stream again as it exits.
        sys.stdout = None
        return 128 + signal.SIGPIPE
    return 0
