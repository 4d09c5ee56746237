"""Convert GSM8K's questions and worked answers to the rows that verl makes of them."""

import re
from collections import Counter
from collections.abc import Sequence

from data_prep.convert.command import command_parser, save_folder, short_errors
from data_prep.convert.conversion import add_source_flag, convert_data_set
from data_prep.convert.sources import HubSet
from data_prep.convert.splitting import Conversation
from data_prep.rows.fields import text_field
from data_prep.rows.reader import Record
from data_prep.rows.schema import row_fields

_HUB_SET = HubSet("openai/gsm8k", "main")
_DATA_SOURCE = "openai/gsm8k"
_INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'
# OpenAI's file of model solutions ends its own with "A: 18". A fraction is not read as its numerator.
_FINAL_ANSWER = re.compile(r"(?:#### |^A: )(-?\.?[0-9][0-9.,]*+)(?!/)", re.MULTILINE)
_COLUMNS_ADVICE = "GSM8K rows have 'question' and 'answer'; a file with 'prompt' rows needs no converting."


def main(argv: Sequence[str] | None = None) -> None:
    parser = command_parser("gsm8k", __doc__, "~/data/gsm8k")
    add_source_flag(parser, _HUB_SET)
    args = parser.parse_args(argv)
    with short_errors():
        convert_data_set(args, save_folder(args), _HUB_SET, _convert)


def _convert(record: Record, dropped: Counter[str]) -> Conversation | None:
    question = text_field(record, "question", _COLUMNS_ADVICE)
    column = (
        "ground_truth"
        if record.fields.get("answer") is None and "ground_truth" in record.fields
        else "answer"
    )
    answer = text_field(record, column, _COLUMNS_ADVICE)
    if not question.strip():
        dropped["rows with an empty question"] += 1
        return None
    numbers = _FINAL_ANSWER.findall(answer)
    final = numbers[-1].replace(",", "").rstrip(".") if numbers else ""
    if not final or final.count(".") > 1:
        dropped["rows with no number after '#### ' in the answer"] += 1
        return None
    row = row_fields(
        data_source=_DATA_SOURCE,
        prompt=[{"role": "user", "content": f"{question} {_INSTRUCTION}"}],
        ability="math",
        style="rule",
        ground_truth=final,
        extra_info={"answer": answer, "question": question},
    )
    return Conversation([question], [row])


if __name__ == "__main__":
    main()
