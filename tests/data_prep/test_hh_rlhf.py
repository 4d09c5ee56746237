import pytest

from data_prep import hh_rlhf
from tests.cases import SAMPLE_DATA, needs_sample_data, reference_cases

PROMPT = "\n\nHuman: Hi.\n\nAssistant: Hello.\n\nHuman: Name a planet.\n\nAssistant:"
ANTHROPIC = {"chosen": PROMPT + " Mars.", "rejected": PROMPT + " Moon.\n\nAssistant: Or not."}
DAHOAS = {
    "prompt": PROMPT,
    "response": " Mars.",
    "chosen": " Mars.",
    "rejected": " Moon.\n\nAssistant: Or not.",
}


@pytest.fixture
def convert(prepare, write_jsonl):
    def run(rows, split="rl"):
        flags = ("--split", split, "--test_fraction", 0)
        return prepare(hh_rlhf, write_jsonl(rows), *flags, subfolder=split)["train"]

    return run


def contents(row):
    return [message["content"] for message in row["prompt"]] + [row["reward_model"]["ground_truth"]]


@pytest.mark.parametrize(
    "case",
    reference_cases("hh_dialogues", "one_turn", "two_turns", "open_ended", "repeated_role", "inline_marker"),
)
def test_turns_match_polar(case):
    expected = [{**turn, "role": turn["role"].replace("human", "user")} for turn in case["outputs"]["turns"]]
    assert hh_rlhf.parse_dialogue(case["inputs"]["text"]) == expected


@pytest.mark.parametrize("case", reference_cases("hh_dialogues", "empty_middle_turn"))
def test_an_empty_turn_does_not_swallow_the_next(case):
    turns = hh_rlhf.parse_dialogue(case["inputs"]["text"])
    assert turns[1:3] == [{"role": "assistant", "content": ""}, {"role": "user", "content": "Hello?"}]


@pytest.mark.parametrize("raw", [ANTHROPIC, DAHOAS])
def test_both_layouts_give_the_same_rows(convert, raw):
    [row] = convert([raw])
    assert [message["role"] for message in row["prompt"]] == ["user", "assistant", "user"]
    assert contents(row) == ["Hi.", "Hello.", "Name a planet.", "Mars."]
    assert (row["data_source"], row["ability"]) == ("Dahoas/full-hh-rlhf", "alignment")
    assert convert([raw], "rm") == [{key: DAHOAS[key] for key in ("prompt", "chosen", "rejected")}]
    assert convert([raw], "sft") == [
        {"prompt": PROMPT, "response": DAHOAS[key]} for key in ("chosen", "rejected")
    ]


def test_a_reply_in_two_turns_stays_out_of_the_prompt(convert):
    [row] = convert([{"chosen": "Human: Hi.\n\nAssistant: One.\n\nAssistant: Two."}])
    assert contents(row) == ["Hi.", "One.\n\nTwo."]


@pytest.mark.parametrize("split", ["rl", "rm"])
@pytest.mark.parametrize(
    ("transcript", "reason"),
    [
        ("", "do not open with 'Human:'"),
        ("\n\nAssistant: Hi.", "do not open with 'Human:'"),
        ("\n\nHuman: Hi.", "no reply to the last human turn"),
        ("\n\nHuman: \n\nAssistant: Yes?", "last human turn is empty"),
        ("\n\nHuman: Hi.\n\nAssistant: ", "an empty reply"),
    ],
)
def test_unusable_rows_are_counted(convert, capsys, transcript, reason, split):
    assert len(convert([ANTHROPIC, {"chosen": transcript, "rejected": transcript}], split)) == 1
    assert f"{reason}: 1\n" in capsys.readouterr().out


def test_cuts_and_copies_of_a_dialogue_stay_in_one_split(prepare, write_jsonl):
    openings = [f"\n\nHuman: Topic {number}?\n\nAssistant: Yes." for number in range(20)]
    rows = [{"chosen": text + more} for more in ("", "", PROMPT + " Mars.") for text in openings]
    files = prepare(hh_rlhf, write_jsonl(rows), "--test_fraction", 0.3, subfolder="rl")
    train, test = ({contents(row)[0] for row in files[split]} for split in ("train", "test"))
    assert (len(train), len(test), train & test) == (14, 6, set())


@needs_sample_data
@pytest.mark.parametrize("split", ["rl", "sft", "rm"])
def test_published_rows_convert_alike_from_both_layouts(prepare, split):
    raw, derived = (
        prepare(hh_rlhf, SAMPLE_DATA / "hh_rlhf" / name, "--split", split, subfolder=split)
        for name in ("raw.jsonl", "derived_prompt_response.jsonl")
    )
    assert raw == derived
    assert len(raw["train"] + raw["test"]) == (86 if split == "sft" else 43)
