"""Convert HH-RLHF transcripts, in Anthropic's or Dahoas's columns, to prompts with real turns."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from data_prep.convert.command import DEFAULT_TEST_FRACTION, command_parser, exit_without_traceback
from data_prep.convert.conversion import convert_dataset
from data_prep.convert.sources import HubDataset
from data_prep.convert.splitting import Conversation
from data_prep.rows.fields import text_field
from data_prep.rows.messages import Message
from data_prep.rows.reader import Record
from data_prep.rows.schema import row_fields

_HUB_DATASET = HubDataset("Dahoas/full-hh-rlhf")
_DATA_SOURCE = "Dahoas/full-hh-rlhf"
_RM_TEST_FRACTION = 0.25
# Ends at the colon: taking the blank space after it would eat the marker that follows an empty turn.
_MARKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant):")
_ROLES = {"Human": "user", "Assistant": "assistant"}
_COLUMNS_ADVICE = "HH-RLHF rows have 'chosen' and 'rejected': whole transcripts, or replies to a 'prompt'."


@exit_without_traceback()
def main(argv: Sequence[str] | None = None) -> None:
    converters = {"rl": _rl_rows, "sft": _sft_rows, "rm": _rm_rows}
    parser = command_parser("hh_rlhf", __doc__, _HUB_DATASET, "~/data/full_hh_rlhf")
    parser.add_argument(
        "--split",
        choices=converters,
        default="rl",
        help="kind of rows, written under DIR/<split>/ (default rl); rm holds out 0.25",
    )
    args = parser.parse_args(argv)
    fraction = _RM_TEST_FRACTION if args.split == "rm" else DEFAULT_TEST_FRACTION
    convert_dataset(args, converters[args.split], args.split, fraction)


def parse_dialogue(transcript: str) -> list[Message]:
    """Split a transcript into turns, empty and repeated ones included; [] unless a marker opens it."""
    before, *pieces = _MARKER.split(transcript)
    if before:
        return []
    return [
        {"role": _ROLES[speaker], "content": text.strip()}
        for speaker, text in zip(pieces[::2], pieces[1::2], strict=True)
    ]


def _rl_rows(record: Record, dropped: Counter[str]) -> Conversation | None:
    column = "chosen" if record.fields.get("response") is None else "response"
    turns = _alternating_turns(_transcript(record, column))
    if reason := _drop_reason(turns, replies=[turn["content"] for turn in turns[-1:]]):
        dropped[reason] += 1
        return None
    row = row_fields(
        data_source=_DATA_SOURCE,
        prompt=turns[:-1],
        ability="alignment",
        style="model",
        ground_truth=turns[-1]["content"],
        extra_info={},
    )
    return Conversation([turns[0]["content"]], [row])


def _rm_rows(record: Record, dropped: Counter[str]) -> Conversation | None:
    chosen, rejected = _transcript(record, "chosen"), _transcript(record, "rejected")
    prompt = _given_prompt(record) or _shared_prompt(chosen, rejected)
    row = {"prompt": prompt, "chosen": chosen[len(prompt) :], "rejected": rejected[len(prompt) :]}
    turns = _alternating_turns(prompt)
    if reason := _drop_reason(turns, replies=[row["chosen"], row["rejected"]]):
        dropped[reason] += 1
        return None
    return Conversation([turns[0]["content"]], [row])


def _sft_rows(record: Record, dropped: Counter[str]) -> Conversation | None:
    pair = _rm_rows(record, dropped)
    if pair is None:
        return None
    [row] = pair.rows
    return Conversation(
        pair.opening, [{"prompt": row["prompt"], "response": row[reply]} for reply in ("chosen", "rejected")]
    )


def _given_prompt(record: Record) -> str:
    """Return Dahoas's `prompt` column, or "" in Anthropic's layout."""
    return "" if record.fields.get("prompt") is None else text_field(record, "prompt", _COLUMNS_ADVICE)


def _transcript(record: Record, column: str) -> str:
    text = text_field(record, column, _COLUMNS_ADVICE)
    prompt = _given_prompt(record)
    return text if text.startswith(prompt) else prompt + text


def _shared_prompt(chosen: str, rejected: str) -> str:
    """Return the text up to the last marker that both transcripts share. A reply can hold markers too."""
    end = 0
    for marker in _MARKER.finditer(chosen):
        if not rejected.startswith(chosen[end : marker.end()], end):
            break
        end = marker.end()
    return chosen[:end]


def _alternating_turns(transcript: str) -> list[Message]:
    """Join a speaker's consecutive turns, which many chat templates refuse."""
    return [
        {"role": role, "content": "\n\n".join(turn["content"] for turn in run if turn["content"])}
        for role, run in groupby(parse_dialogue(transcript), key=lambda turn: turn["role"])
    ]


def _drop_reason(turns: list[Message], replies: list[str]) -> str | None:
    if not turns or turns[0]["role"] != "user":
        return "rows that do not open with 'Human:'"
    if turns[-1]["role"] != "assistant":
        return "rows with no reply to the last human turn"
    if not turns[-2]["content"]:
        return "rows whose last human turn is empty"
    if not all(reply.strip() for reply in replies):
        return "rows with an empty reply"
    return None


if __name__ == "__main__":
    main()
