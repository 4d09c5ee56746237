"""Convert DAPO-Math-17k, or other problems with a short final answer, to rows for the dapo_math rule."""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from functools import partial

from data_prep.convert.command import command_parser, exit_without_traceback
from data_prep.convert.conversion import convert_dataset
from data_prep.convert.prompts import contents, read_prompt, with_request
from data_prep.convert.sources import HubDataset
from data_prep.convert.splitting import Conversation
from data_prep.rows.fields import first_filled, optional_text, require_any_column, wrong_value
from data_prep.rows.reader import Record
from data_prep.rows.schema import row_fields

_HUB_DATASET = HubDataset("BytedTsinghua-SIA/DAPO-Math-17k")
_DATA_SOURCE = "math_dapo"
_PROMPT_COLUMNS = ("prompt", "problem", "question")
_ANSWER_COLUMNS = ("reward_model.ground_truth", "label", "answer", "ground_truth")
_REQUEST = 'End your reply with a line that has "Answer: " and then the final answer alone.'
# A bare "Answer:" at the end of a line is a cue to begin, not a request for the format.
_ASKS_FOR_ANSWER_LINE = re.compile(r"""Answer: *["'`$<\\]""")


@exit_without_traceback()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command_parser("dapo_math", __doc__, _HUB_DATASET)
    convert_dataset(parser.parse_args(argv), partial(_convert, seen=set()))


def _convert(record: Record, dropped: Counter[str], seen: set[bytes]) -> Conversation | None:
    chat = read_prompt(record, _PROMPT_COLUMNS, dropped)
    if chat is None:
        return None
    answer = _read_answer(record)
    if answer is None or "\n" in answer:
        dropped["rows with no answer" if answer is None else "rows whose answer is more than one line"] += 1
        return None
    # Copies of the public set list each problem many times over.
    digest = hashlib.blake2b(json.dumps([chat, answer]).encode(), digest_size=16).digest()
    if digest in seen:
        dropped["repeats of an earlier row"] += 1
        return None
    seen.add(digest)
    asks = any(map(_ASKS_FOR_ANSWER_LINE.search, contents(chat)))
    row = row_fields(
        data_source=_DATA_SOURCE,
        prompt=chat if asks else with_request(chat, _REQUEST),
        ability="math",
        style="rule",
        ground_truth=answer,
        extra_info={"id": optional_text(first_filled(record, ("id", "extra_info.index"))[1])},
    )
    return Conversation(contents(chat), [row])


def _read_answer(record: Record) -> str | None:
    require_any_column(record, _ANSWER_COLUMNS, "Put the final answer in one of these.")
    column, answer = first_filled(record, _ANSWER_COLUMNS)
    if answer is None:
        return None
    if isinstance(answer, str):
        return answer.strip()
    if type(answer) is int or (isinstance(answer, float) and math.isfinite(answer)):
        # A column that holds one decimal stores 88 as 88.0, which a response writes as 88.
        return format(Decimal(str(answer)), "f").removesuffix(".0")
    raise wrong_value(record.where, column, answer, "the final answer, as a number or as text")


if __name__ == "__main__":
    main()
