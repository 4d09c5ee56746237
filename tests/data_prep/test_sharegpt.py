import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep import sharegpt
from tests.cases import SAMPLE_DATA, needs_sample_data
from tests.reward.rule_cases import seeded


def turns(*texts, role_key="from", content_key="value"):
    return [dict(zip((role_key, content_key), text.split(":"), strict=True)) for text in texts]


@pytest.fixture
def convert(prepare, write_jsonl):
    """Each row as "prompt turns -> reply"."""

    def run(*records):
        rows = prepare(sharegpt, write_jsonl(records), "--test_fraction", 0)["train"]
        return [
            " ".join(f"{message['role']}:{message['content']}" for message in row["prompt"])
            + f" -> {row['reward_model']['ground_truth']}"
            for row in rows
        ]

    return run


CHAT = ("system:s", "human:a", "gpt:b", "human:c", "gpt:d")
PARTS = [{"type": "reasoning", "value": "hm"}, {"type": "text", "text": "d"}]


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": turns(*CHAT)},
        {"conversations": json.dumps(turns(*CHAT))},
        {"conversations": turns(*CHAT[1:]), "system": "s"},
        {"conversations": turns(*CHAT[:-1]), "chosen": turns("gpt:d")[0], "rejected": turns("gpt:x")[0]},
        {"conversations": turns(*CHAT[:-1]), "chosen": "d"},
        {"conversations": turns(*CHAT[:-1]), "chosen": json.dumps(turns("gpt:d")[0])},
        {"conversations": turns(*CHAT[:-1]), "chosen": json.dumps(turns(*CHAT))},
        {"conversations": [json.dumps(turn) for turn in turns(*CHAT)]},
        {"conversations": turns("System:s", "USER:a", "ChatGPT:b", "Human:c", "bing:d")},
        {"conversations": None, "messages": turns(*CHAT, role_key="role", content_key="content")},
        {"messages": [*turns(*CHAT[:-1]), {"role": "assistant", "content": PARTS}], "label": True},
    ],
)
def test_every_layout_gives_a_row_for_each_reply(convert, record):
    assert convert(record) == ["system:s user:a -> b", "system:s user:a assistant:b user:c -> d"]


@pytest.mark.parametrize(
    ("chat", "reason"),
    [
        (turns("gpt:x", "human:a", "gpt:b"), "replies with no user turn before them: 1"),
        (turns("human:x", "human:a", "gpt:b", "human:y"), "user turns with no reply: 2"),
        (turns("human:a", "function_call:x", "observation:y", "gpt:b"), "tool calls and results: 2"),
        ([*turns("human:a"), {"role": "assistant", "tool_calls": [{}]}, *turns("gpt:b")], "and results: 1"),
        (turns("human:a", "narrator:x", "gpt:b"), "unknown role: 1"),
        (turns("system:", "human:a", "system:x", "gpt:b"), "system turns after the first: 1"),
        (turns("human:a", "gpt:b", "human: ", "gpt:x"), "replies to an empty user turn: 1"),
    ],
)
def test_what_is_left_out_is_counted(convert, capsys, chat, reason):
    assert convert({"conversations": chat}) == ["user:a -> b"]
    assert reason in capsys.readouterr().out


def test_an_empty_reply_stays_in_later_prompts_but_gets_no_row(convert):
    chat = turns("human:a", "gpt:", "human:c", "gpt:d")
    assert convert({"conversations": chat}) == ["user:a assistant: user:c -> d"]


def test_a_reply_labelled_bad_is_no_ground_truth(convert):
    assert convert({"conversations": turns(*CHAT[1:]), "label": False}) == ["user:a -> b"]


def test_rows_name_their_conversation_and_turn(prepare, write_jsonl):
    source = write_jsonl([{"id": 7, "conversations": turns(*CHAT)}, {"conversations": turns(*CHAT)}])
    infos = [row["extra_info"] for row in prepare(sharegpt, source, "--test_fraction", 0)["train"]]
    assert [info["turn"] for info in infos] == [0, 1, 0, 1]
    assert infos[0]["id"] == infos[1]["id"] == "7" != infos[2]["id"] == infos[3]["id"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "no column 'conversations' or 'messages'"),
        ({"conversations": 3}, "conversations is 3"),
        ({"conversations": ["a"]}, r"conversations\[0\] is 'a'"),
        ({"conversations": [{"from": "human", "txt": "a"}]}, r"conversations\[0\].value is missing"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "Only text"),
    ],
)
def test_a_broken_row_is_named(convert, record, message):
    with pytest.raises(SystemExit, match=rf"raw\.jsonl, line 2.*{message}"):
        convert({"conversations": turns(*CHAT)}, record)


@needs_sample_data
def test_published_shapes_give_alternating_prompts_and_separate_splits(prepare):
    files = prepare(sharegpt, SAMPLE_DATA / "sharegpt")
    openings = {split: set() for split in files}
    for split, rows in files.items():
        for row in rows:
            roles = [message["role"] for message in row["prompt"] if message["role"] != "system"]
            assert roles == ["user", "assistant"] * row["extra_info"]["turn"] + ["user"]
            assert row["reward_model"]["ground_truth"].strip()
            openings[split].add(str(row["prompt"][: len(row["prompt"]) - len(roles) + 1]))
    assert len(files["train"] + files["test"]) == 259
    assert not openings["train"] & openings["test"]


@pytest.mark.parametrize(
    ("flags", "kept", "reason"),
    [
        ((), 500, "past --max_turns 500: 4,500"),
        (("--max_turns", 3), 3, "past --max_turns 3: 4,997"),
        (("--max_prompt_chars", 5), 3, "over --max_prompt_chars 5: 497"),
    ],
)
def test_a_very_long_chat_gives_bounded_output(write_jsonl, tmp_path, capsys, flags, kept, reason):
    source = write_jsonl([{"conversations": turns("human:a", "gpt:b") * 5000}])
    paths = ("--local_dataset_path", source, "--local_save_dir", tmp_path / "out")
    sharegpt.main([str(word) for word in (*paths, "--test_fraction", 0, *flags)])
    report = capsys.readouterr().out
    assert f"Rows kept: {kept}\n" in report
    assert reason in report


@settings(seeded, max_examples=30)
@given(st.lists(st.sampled_from(["human", "User", "gpt", "BING", "system", "observation", "narrator"])))
def test_any_order_of_roles_gives_prompts_that_alternate_and_precede_their_reply(prepare, write_jsonl, roles):
    chat = [{"from": role, "value": str(place)} for place, role in enumerate([*roles, "human", "gpt"])]
    for row in prepare(sharegpt, write_jsonl([{"conversations": chat}]), "--test_fraction", 0)["train"]:
        dialogue = [message for message in row["prompt"] if message["role"] != "system"]
        places = [
            *(int(message["content"]) for message in dialogue),
            int(row["reward_model"]["ground_truth"]),
        ]
        assert [message["role"] for message in dialogue] == ["user", "assistant"] * (len(dialogue) // 2) + [
            "user"
        ]
        assert places == sorted(set(places))
