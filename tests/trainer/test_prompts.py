"""From files to token ids, and from prompts to batches."""

import pandas as pd
import pytest

from data_prep.rows.schema import Row
from tests.runs import chat_row, write_rows
from tests.tiny import BOS, CHAT_TEMPLATE, save_tiny_model, tiny_tokenizer
from tests.trainer.planning import planner_of, refused_by
from trainer.data.rendering import Renderer
from trainer.main_ppo import main

NO_START_TEMPLATE = CHAT_TEMPLATE.replace("{{ bos_token }}", "")


def row_of(prompt):
    return Row("toy", prompt, None, {}, "here")


def indices(run, step):
    return [line["extra_info"]["index"] for line in run.dump(step)[::3]]


def templated(text):
    chat = [{"role": "user", "content": text}]
    return tiny_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("tokenizer", "prompt", "starts"),
    [
        ({}, [{"role": "user", "content": "Hi"}], 1),
        ({"adds_bos": False}, [{"role": "user", "content": "Hi"}], 1),
        ({"adds_bos": False, "chat_template": NO_START_TEMPLATE}, [{"role": "user", "content": "Hi"}], 0),
        ({}, "Hi", 1),
        ({}, "<s>Hi", 1),
        ({"adds_bos": False}, "Hi", 0),
    ],
)
def test_the_start_token_appears_once_where_it_is_expected(tokenizer, prompt, starts):
    (ids,) = Renderer(tiny_tokenizer(**tokenizer), {}).encode([row_of(prompt)])
    assert ids.count(BOS) == starts == ids[:1].count(BOS)


@pytest.mark.parametrize(
    ("side", "adds_bos", "expected"),
    [
        ("left", False, "fghij"),
        ("right", False, "abcde"),
        ("middle", False, "abhij"),
        ("left", True, "<s>ghij"),
        ("middle", True, "<s>ahij"),
    ],
)
def test_truncation_sides(side, adds_bos, expected):
    tokenizer = tiny_tokenizer(adds_bos=adds_bos)
    renderer = Renderer(tokenizer, {})
    (ids,) = renderer.encode([row_of("abcdefghij")])
    assert tokenizer.decode(renderer.truncate(ids, [], 5, side, row_of("abcdefghij"))[0]) == expected


def test_the_limit_counts_the_templated_prompt_everywhere(train):
    limit = len(templated("Question 5?????"))
    options = [f"data.max_prompt_length={limit}", f"data.val_files={train.train_file}", "data.shuffle=false"]
    run = train.validated(
        *options,
        "data.filter_overlong_prompts=true",
        "data.train_batch_size=6",
        "trainer.total_training_steps=1",
    )
    assert run.out.count("6 of 10 rows, 4 dropped as too long") == 2
    expected = [templated(f"Question {index}" + "?" * index) for index in range(6)]
    assert [line["prompt_ids"] for line in run.dump(0, "validation")] == expected
    assert [line["prompt_ids"] for line in run.dump(1)[::3]] == expected
    assert run.series("prompt_length/clip_ratio")[0] == pytest.approx(1 / 6)

    truncated = planner_of(train, *options, "data.truncation=left").validation
    assert truncated.describe() == "10 of 10 rows, 4 truncated"
    assert list(truncated.prompts[9].token_ids) == [
        BOS,
        *templated("Question 9" + "?" * 9)[1 - limit :],
    ]


def test_template_variables_and_a_custom_template(train, tmp_path):
    folder = save_tiny_model(tmp_path / "base", tokenizer=tiny_tokenizer(chat_template=None))
    assert "custom_chat_template" in refused_by("training", train, f"M.path={folder}")
    run = train.validated(
        f"M.path={folder}",
        "M.custom_chat_template='{{ greeting }} {{ messages[0].content }}'",
        "+data.apply_chat_template_kwargs.greeting=Hello",
        "+data.apply_chat_template_kwargs.greting=Hi",
    )
    assert all(line["input"].startswith("Hello Question") for line in run.dump(1) + run.dump(0, "validation"))
    assert "does not read it: data.apply_chat_template_kwargs.greting" in run.err
    assert "kwargs.greeting" not in run.err


def test_parquet_jsonl_lists_and_another_column_give_the_same_prompts(train, tmp_path):
    rows = [chat_row(index) for index in range(10)]
    for row in rows:
        row["question"] = row.pop("prompt")
    pd.DataFrame(rows[:6]).to_parquet(tmp_path / "a.parquet")
    write_rows(tmp_path / "b.jsonl", rows[6:])
    split = planner_of(train, "data.train_files=[a.parquet,b.jsonl]", "data.prompt_key=question").training
    assert split.fingerprint == planner_of(train).training.fingerprint
    assert [prompt.index for prompt in split.prompts] == list(range(10))


def test_epochs_shuffle_anew_and_drop_a_reported_remainder(train):
    run = train("trainer.total_training_steps=null", "trainer.total_epochs=2")
    assert "4 in total; an epoch has 2 and drops the last 2 rows" in run.out
    assert run.series("training/epoch") == [0, 0, 1, 1]
    first, second = indices(run, 1) + indices(run, 2), indices(run, 3) + indices(run, 4)
    assert len(set(first)) == len(set(second)) == 8
    assert first != second and first != sorted(first)
    assert indices(train("data.seed=9", "trainer.total_training_steps=1"), 1) != first[:4]

    run = train("data.shuffle=false", "trainer.total_epochs=1", "trainer.total_training_steps=3")
    assert [indices(run, step) for step in (1, 2, 3)] == [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]]


def test_max_samples_keeps_the_first_rows_or_random_ones(train):
    run = train.validated("data.train_max_samples=4", "data.val_max_samples=2", "data.shuffle=false")
    assert indices(run, 1) == indices(run, 2) == [0, 1, 2, 3]
    assert [line["gts"] for line in run.dump(0, "validation")] == ["20", "21"]
    drawn = {prompt.index for prompt in planner_of(train, "data.train_max_samples=4").training.prompts}
    assert len(drawn) == 4 and drawn != {0, 1, 2, 3}


@pytest.mark.parametrize("running", [1, 3, 256])
def test_validation_counts_each_row_once(train, running):
    run = train.validated(f"R.max_num_seqs={running}", "trainer.val_only=true")
    lines = run.dump(0, "validation")
    assert [line["extra_info"]["index"] for line in lines] == [20, 21, 22, 23, 24]
    assert run.series("val-core/toy/acc/mean@1") == [pytest.approx(sum(line["score"] for line in lines) / 5)]
    assert run.series("step") == [0] and not (run.folder / "final_model").exists()


def test_the_quickstart_ends_with_an_answer_and_the_model_folder(train, model_folder, capsys):
    small = [
        f"actor_rollout_ref.model.path={model_folder()}",
        "data.max_prompt_length=256",
        "trainer.device=cpu",
    ]
    small += ["trainer.total_training_steps=1", "data.val_max_samples=4", "data.max_response_length=4"]
    assert main(["--config-name", "quickstart", *small]) == 0
    out, err = capsys.readouterr()
    assert "Before (step 0" in out and "After (step 1" in out and "Warning" not in err
    assert out.splitlines()[-1].endswith("checkpoints/cohort/quickstart/final_model")
