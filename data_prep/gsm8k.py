"""Convert GSM8K's questions and worked answers to the rows that verl makes of them."""

import re
from collections import Counter
from collections.abc import Sequence

from data_prep.convert.command import command_parser, exit_without_traceback
from data_prep.convert.conversion import convert_dataset
from data_prep.convert.sources import HubDataset
from data_prep.convert.splitting import Conversation
from data_prep.rows.fields import filled_key, text_field
from data_prep.rows.reader import Record
from data_prep.rows.schema import row_fields

_HUB_DATASET = HubDataset("openai/gsm8k", "main")
_DATA_SOURCE = "openai/gsm8k"
_INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'
# OpenAI's file of model solutions ends each with "A: 18". A fraction is not read as its numerator.
_FINAL_ANSWER = re.compile(r"(?:#### |^A: )(-?\.?[0-9][0-9.,]*+)(?!/)", re.MULTILINE)
_COLUMNS_ADVICE = "GSM8K rows have 'question' and 'answer'; a file with 'prompt' rows needs no converting."


@exit_without_traceback()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command_parser("gsm8k", __doc__, _HUB_DATASET, "~/data/gsm8k")
    convert_dataset(parser.parse_args(argv), _convert)


def _convert(record: Record, dropped: Counter[str]) -> Conversation | None:
    question = text_field(record, "question", _COLUMNS_ADVICE)
    answer = text_field(record, filled_key(record.fields, "answer", "ground_truth"), _COLUMNS_ADVICE)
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
