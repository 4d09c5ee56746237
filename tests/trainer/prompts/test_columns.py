"""The system prompt, and the column of the ground truth."""

import json
import re
from contextlib import nullcontext

import pytest

from tests.runs import chat_row, write_rows
from tests.trainer.prompts.chats import (
    ASK,
    refusal,
    says,
    template,
)
from tests.trainer.test_config import loaded
from trainer.base.errors import UserError
from trainer.data.prompts import describe_truths, load_prompts
from trainer.setup.rewards import truth_readers


@pytest.mark.parametrize("text", [r"A.\nB", r"a\n\nb", r"a\n b", r"a\n", r"Steps:\n1. Add"])
def test_a_typed_line_break_in_the_system_prompt_is_refused(text):
    with pytest.raises(UserError, match=r"system_prompt.*backslash and an n"):
        loaded(f"data.system_prompt='{text}'")


@pytest.mark.parametrize("text", [r"Use \nabla, \neq and \nRightarrow", r'Write "\n"', "One.\nEnd with \\n"])
def test_a_backslash_that_is_meant_stays_in_the_system_prompt(text):
    assert loaded(f"data.system_prompt={json.dumps(text)}").config.data.system_prompt == text


@pytest.mark.parametrize(
    ("keys", "is_read"),
    [
        (["reward.rule=think_format"], False),
        (["RM.enable=true", "RM.model_path=judge"], False),
        (["RM.enable=true", "RM.model_path=judge", "RM.type=polar"], True),
        (["reward.rule=gsm8k"], True),
        (["FN.path=mine.py"], True),
        (
            ["reward.sources.a.rule=think_format", "reward.sources.b={rule: gsm8k, data_sources: [sums]}"],
            False,
        ),
        (["reward.sources.a.rule=think_format", "reward.sources.b={rule: gsm8k, data_sources: [toy]}"], True),
    ],
)
def test_columns_that_differ_are_refused_only_if_the_ground_truth_is_read(tmp_path, keys, is_read):
    config = loaded(*keys).config
    files = [
        write_rows(
            tmp_path / "rows.jsonl", [{"prompt": "a", "data_source": "toy", "answer": 7, "solution": "So 7"}]
        )
    ]
    with refusal("each could be the ground truth") if is_read else nullcontext():
        result = load_prompts(files, -1, config.data, 0, reads_truth=truth_readers(config))
        assert result.prompts[0].data_row.ground_truth is None


def test_the_system_prompt_comes_first_and_replaces_nothing(read):
    system = says("system", "Be brief")
    for prompt in ([ASK], [system, ASK], [says("system", ""), ASK]):
        assert read(prompt, system_prompt="Be brief") == read([system, ASK])
    with refusal("system message of its own"):
        read([system, ASK], system_prompt="Be slow")
    with refusal("plain text.*data.system_prompt"):
        read("Hi", system_prompt="Be brief")
    with refusal("leaves out message 1"):
        read([ASK], template(where="m.role != 'system'"), system_prompt="Be brief")


def test_the_plan_names_the_ground_truths_column(load, train, tmp_path):
    mixed = [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": 2}, {"prompt": "c"}]
    assert describe_truths(load(mixed)[0]) == "answer in 2 of the rows, none in 1 of the rows"
    rows = [{"prompt": chat_row(i)["prompt"], "answer": "7", "solution": "So 7."} for i in range(4)]
    options = [
        f"data.train_files={write_rows(tmp_path / 'own.jsonl', rows)}",
        "trainer.total_training_steps=1",
    ]
    run = train(*options, "data.ground_truth_key=answer", "data.system_prompt=Think")
    assert re.search(r"Ground truth +answer\n", run.out)
    assert {(line["gts"], line["input"][:12]) for line in run.dump(1)} == {("7", "system\nThink")}
