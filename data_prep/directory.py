"""Generate a task that needs a tool: find a phone number in a staff directory."""

import random
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from data_prep.convert.command import command_parser, exit_without_traceback, save_generated
from data_prep.rows.schema import row_fields

_NAMES = [
    "Ada",
    "Ben",
    "Carla",
    "David",
    "Elena",
    "Felix",
    "Grace",
    "Hugo",
    "Ivy",
    "Jonas",
    "Kate",
    "Leo",
    "Maya",
    "Nina",
    "Omar",
    "Paula",
    "Rosa",
    "Sam",
    "Tara",
    "Victor",
    "Wendy",
    "Yusuf",
    "Zoe",
]
_PEOPLE = 6
# Worded so that a small model calls the tool only now and then.
_QUESTIONS = ("What is {} phone number? Be brief.", "Do you know {} phone number?")


@exit_without_traceback()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command_parser("directory", __doc__)
    parser.add_argument("--rows", type=int, default=1000, help="rows in both files together (default 1000)")
    parser.add_argument(
        "--calls",
        type=int,
        default=1,
        choices=range(1, _PEOPLE),
        help="the most calls, one after another, that a question needs (default 1)",
    )
    parser.add_argument("--seed", type=int, default=0, help="picks the directories (default 0)")
    args = parser.parse_args(argv)
    save_generated(
        args, args.rows, lambda split, size: (_row(split, i, args.seed, args.calls) for i in range(size))
    )


def _row(split: str, index: int, seed: int, most_calls: int) -> dict[str, Any]:
    """Each row has a directory of its own, so no answer can be learnt."""
    rng = random.Random(f"{split} {seed} {index}")
    names, numbers = rng.sample(_NAMES, _PEOPLE + 1), rng.sample(range(100, 1000), _PEOPLE)
    people = [
        {"name": name, "manager": manager, "phone": phone}
        for (name, manager), phone in zip(pairwise(names), numbers, strict=True)
    ]
    calls = rng.randint(1, most_calls)
    question = rng.choice(_QUESTIONS).format(f"{names[0]}'s" + " manager's" * (calls - 1))
    tools_kwargs = {"look_up": {"create_kwargs": {"people": people}}}
    fields = row_fields(
        data_source="directory",
        prompt=[{"role": "user", "content": question}],
        ability="tools",
        style="rule",
        ground_truth=str(people[calls - 1]["phone"]),
        extra_info={"split": split, "index": index, "calls": calls, "tools_kwargs": tools_kwargs},
    )
    return fields | {"agent_name": "tool_agent"}


if __name__ == "__main__":
    main()
