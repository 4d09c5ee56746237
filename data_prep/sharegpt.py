"""Convert ShareGPT chats to one row for each assistant turn, with that turn as the ground truth."""

import argparse
import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from data_prep.convert.command import command_parser, exit_without_traceback
from data_prep.convert.conversion import convert_dataset
from data_prep.convert.sources import HubDataset
from data_prep.convert.splitting import Conversation
from data_prep.rows.fields import filled_key, missing_column, structure, wrong_value
from data_prep.rows.messages import Message, content_text, decoded_message, decoded_messages, standard_role
from data_prep.rows.reader import Record
from data_prep.rows.schema import row_fields

_HUB_DATASET = HubDataset("Aeala/ShareGPT_Vicuna_unfiltered")
_DATA_SOURCE = "sharegpt"
_TURN_COLUMNS = ("conversations", "messages", "conversation")
_TOOL_ROLES = ("tool", "function", "function_call", "function_response", "tool_call", "observation")
_TOOL_CALL_PARTS = ("tool_call", "tool_use")
_REASONING_PARTS = ("reasoning", "thinking")


@exit_without_traceback()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command_parser("sharegpt", __doc__, _HUB_DATASET)
    # Each row repeats all that came before it, so without limits a chat's output grows with its square.
    for flag, default, what in [
        ("--max_turns", 500, "after this many exchanges of a chat"),
        ("--max_prompt_chars", 4_000_000, "whose prompt has more characters than this"),
    ]:
        help_text = f"drop the replies {what} (default {default:,})"
        parser.add_argument(flag, metavar="N", type=_positive, default=default, help=help_text)
    args = parser.parse_args(argv)
    convert = partial(_convert, max_turns=args.max_turns, max_prompt_chars=args.max_prompt_chars)
    convert_dataset(args, convert)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _convert(
    record: Record, dropped: Counter[str], max_turns: int, max_prompt_chars: int
) -> Conversation | None:
    turns = _read_turns(record)
    if not turns:
        dropped["conversations with no turns"] += 1
        return None
    system = _system_messages(record, turns, dropped)
    pairs = list(_pairs(turns, dropped))
    bad_reply = turns[-1] if _is_marked_bad(record) else None
    conversation_id = _conversation_id(record, turns)

    rows, history = [], list(system)
    characters = sum(len(message["content"]) for message in system)
    for index, (question, reply) in enumerate(pairs):
        characters += len(question["content"])
        if index >= max_turns:
            dropped[f"replies past --max_turns {max_turns}"] += 1
        elif characters > max_prompt_chars:
            dropped[f"replies whose prompt is over --max_prompt_chars {max_prompt_chars}"] += 1
        elif not question["content"].strip():
            dropped["replies to an empty user turn"] += 1
        elif not reply["content"].strip():
            dropped["empty replies"] += 1
        elif reply is bad_reply:
            dropped["replies marked bad by label"] += 1
        else:
            rows.append(
                row_fields(
                    data_source=_DATA_SOURCE,
                    prompt=[*history, question],
                    ability="chat",
                    style="model",
                    ground_truth=reply["content"],
                    extra_info={"id": conversation_id, "turn": index},
                )
            )
        history += [question, reply]
        characters += len(reply["content"])
    if not rows:
        return None
    return Conversation([message["content"] for message in [*system, pairs[0][0]]], rows)


def _read_turns(record: Record) -> list[Message]:
    present = [column for column in _TURN_COLUMNS if column in record.fields]
    if not present:
        raise missing_column(record, "'conversations' or 'messages'", "Put the list of turns in one of them.")
    column = next((name for name in present if record.fields[name] is not None), present[0])
    raw_turns = structure(record.fields[column], record.where, column)
    if not isinstance(raw_turns, list):
        raise wrong_value(record.where, column, raw_turns, "a list of turns")
    turns = [_read_turn(turn, record.where, f"{column}[{index}]") for index, turn in enumerate(raw_turns)]

    # Preference data keeps the last reply in a column of its own.
    chosen = record.fields.get("chosen")
    if chosen is not None and turns and turns[-1]["role"] != "assistant":
        turns.append(_chosen_reply(chosen, record.where))
    return turns


def _chosen_reply(chosen: Any, where: str) -> Message:
    """Read the reply from a text, a turn, or a list of turns that ends with it."""
    chosen = decoded_message(decoded_messages(chosen, where, "chosen"), where, "chosen")
    if isinstance(chosen, str):
        return {"role": "assistant", "content": chosen}
    return _read_turn(chosen[-1] if isinstance(chosen, list) and chosen else chosen, where, "chosen")


def _read_turn(turn: Any, where: str, field: str) -> Message:
    """Standardise a turn's role and content. Tool calls and their results get the role "tool"."""
    if isinstance(turn, str) and turn.lstrip().startswith("{"):
        turn = structure(turn, where, field)
    if not isinstance(turn, dict):
        raise wrong_value(where, field, turn, 'a turn like {"from": "human", "value": "..."}')
    role_key, content_key = filled_key(turn, "from", "role"), filled_key(turn, "value", "content")
    role = standard_role(turn.get(role_key), where, f"{field}.{role_key}")
    content = turn.get(content_key)
    parts = content if isinstance(content, list) else []
    calls_tool = turn.get("tool_calls") or turn.get("function_call")
    has_call_part = any(_part_type(part) in _TOOL_CALL_PARTS for part in parts)
    if role.strip().lower() in _TOOL_ROLES or calls_tool or has_call_part:
        return {"role": "tool", "content": ""}
    if parts:
        content = ["" if _part_type(part) in _REASONING_PARTS else part for part in parts]
    if content is None and content_key in turn:
        content = ""
    return {"role": role, "content": content_text(content, where, f"{field}.{content_key}")}


def _part_type(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _system_messages(record: Record, turns: list[Message], dropped: Counter[str]) -> list[Message]:
    """Return the first system turn, else the `system` column, as a list of one message or none."""
    texts = [turn["content"] for turn in turns if turn["role"] == "system"]
    if len(texts) > 1:
        dropped["system turns after the first"] += len(texts) - 1
    if texts and texts[0].strip():
        text = texts[0]
    else:
        text = content_text(record.fields.get("system") or "", record.where, "system")
    return [{"role": "system", "content": text}] if text.strip() else []


def _pairs(turns: list[Message], dropped: Counter[str]) -> Iterator[tuple[Message, Message]]:
    """Pair each assistant turn with the latest user turn that has no reply yet."""
    waiting: list[Message] = []
    for turn in turns:
        if turn["role"] == "user":
            waiting.append(turn)
        elif turn["role"] == "assistant" and waiting:
            yield waiting.pop(), turn
            dropped.update("user turns with no reply" for _ in waiting)
            waiting = []
        elif turn["role"] == "assistant":
            dropped["replies with no user turn before them"] += 1
        elif turn["role"] == "tool":
            dropped["tool calls and results"] += 1
        elif turn["role"] != "system":
            dropped["turns with an unknown role"] += 1
    dropped.update("user turns with no reply" for _ in waiting)


def _is_marked_bad(record: Record) -> bool:
    """KTO data judges the last reply in `label`. Other sets use that column for topics, so 0 is not false."""
    return str(record.fields.get("label")).lower() == "false"


def _conversation_id(record: Record, turns: list[Message]) -> str:
    """Return the id as text, since a parquet column has one type and files mix numbers with names."""
    if record.fields.get("id") is not None:
        return str(record.fields["id"])
    return hashlib.blake2b(json.dumps(turns).encode(), digest_size=8).hexdigest()


if __name__ == "__main__":
    main()
