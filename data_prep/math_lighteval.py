"""Convert MATH's problems and worked solutions to the rows that verl makes of them."""

import re
from collections import Counter
from collections.abc import Sequence

from data_prep.convert.command import command_parser, exit_without_traceback
from data_prep.convert.conversion import convert_dataset
from data_prep.convert.sources import HubDataset
from data_prep.convert.splitting import Conversation
from data_prep.rows.fields import text_field
from data_prep.rows.reader import Record
from data_prep.rows.schema import row_fields

_DATA_SOURCE = "DigitalLearningGmbH/MATH-lighteval"
_INSTRUCTION = "Let's think step by step and output the final answer within \\boxed{}."
_COLUMNS_ADVICE = "MATH rows have 'problem' and 'solution'; a file with 'prompt' rows needs no converting."


@exit_without_traceback()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command_parser("math_lighteval", __doc__, HubDataset(_DATA_SOURCE), "~/data/math")
    convert_dataset(parser.parse_args(argv), _convert)


def _convert(record: Record, dropped: Counter[str]) -> Conversation | None:
    problem, solution = (text_field(record, column, _COLUMNS_ADVICE) for column in ("problem", "solution"))
    if not problem.strip():
        dropped["rows with an empty problem"] += 1
        return None
    if not (answer := _last_box(solution)).strip():
        dropped["rows with no answer in the solution's last \\boxed{}"] += 1
        return None
    row = row_fields(
        data_source=_DATA_SOURCE,
        prompt=[{"role": "user", "content": f"{problem} {_INSTRUCTION}"}],
        ability="math",
        style="rule",
        ground_truth=answer,
        extra_info={},
    )
    return Conversation([problem], [row])


def _last_box(solution: str) -> str:
    """Return the content of the last `\\boxed{7}` or `$\\boxed 7$`, or nothing."""
    _, box, rest = solution.rpartition("\\boxed")
    if not box or not (rest := rest.lstrip(" ")).startswith("{"):
        return rest.partition("$")[0] if box and "$" in rest else ""
    depth = 0
    for brace in re.finditer("[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return rest[1 : brace.start()]
    return ""


if __name__ == "__main__":
    main()
