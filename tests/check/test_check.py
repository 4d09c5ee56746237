"""The check agrees with a run, goes on past every problem, and leaves no trace."""

import fcntl
import importlib.util
import os
import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from tests.runs import chat_row, write_rows
from tests.tiny_vision import picture
from tests.trainer.planning import config_of
from tests.trainer.test_images import inline, parquet, pictured
from trainer.check import main, survey
from trainer.data import row_sample
from trainer.setup.plan import make_plan

CLUSTER = ("trainer.device=cuda", "trainer.n_gpus_per_node=8", "R.name=vllm")


def files_under(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if "__pycache__" not in path.parts}


@pytest.mark.parametrize(
    "limit",
    [
        ("data.filter_overlong_prompts=true", "data.max_prompt_length=36", "data.train_max_samples=9"),
        ("data.truncation=left", "data.max_prompt_length=36"),
    ],
)
def test_the_plan_is_the_runs_own(check, train, limit):
    overrides = (
        *limit,
        f"data.val_files={train.val_file}",
        "data.train_batch_size=2",
        "A.ppo_mini_batch_size=1",
    )
    overrides += ("trainer.total_training_steps=1", "trainer.val_before_train=false")
    checked = check(*overrides)
    run = train(*overrides, folder=train.folder / "run")
    plan = run.out.partition("Plan\n")[2].partition("\nstep:")[0]
    assert "dropped as too long" in plan or "truncated" in plan
    assert checked.section("Plan").partition("Prompt sharing")[0].split() == plan.split()


def test_it_shows_a_prompt_its_lengths_and_the_savings(check, train, no_weights):
    write_rows(train.train_file, [chat_row(i, "x" * (i + 1)) for i in range(100)])
    before = files_under(train.folder)
    checked = check("data.max_response_length=8", "A.ppo_max_token_len_per_gpu=4000")
    assert files_under(train.folder) == before
    assert checked.out.endswith("No problem found.\n")
    assert checked.section("A prompt").split("\n")[1:] == [
        "  | <s><|turn|>user",
        "  | x</s><|turn|>assistant",
        "  | ",
    ]
    # The template adds 19 tokens.
    assert "50% up to 69, 90% up to 109, 99% up to 118, the longest 119" in checked.out
    assert f"saves {4 * 2 * 70} of a step's {4 * 3 * (70 + 7)} tokens" in checked.out


def test_every_problem_is_listed_in_one_pass(check, train, no_weights):
    good = [chat_row(i, data_source="openai/gsm8k") for i in range(8)]
    bad = [
        {"question": "no prompt"},
        chat_row(1, prompt=7),
        chat_row(2, prompt=8),
        chat_row(3, "x" * 600, data_source="openai/gsm8k"),
        chat_row(4, data_source="openai/gsm8k", reward_model={"ground_truth": "four"}),
    ]
    write_rows(train.train_file, good + bad)
    (train.folder / "run").write_text("a file")
    checked = check(
        "trainer.sed=1",
        "R.top_p=7",
        "trainer.resume_mode=auto",
        "trainer.rollout_data_dir=null",
        "A.ppo_mini_batch_size=5",
        "data.val_files=absent.jsonl",
        "FN.path=null",
        "reward.sources.sum.rule=gsm8k",
        "reward.sources.sum.wieght=2",
        "reward.sources.mine.custom_reward_function.path=absent.py",
        "reward.sources.crash.custom_reward_function.path=rewards.py",
        "reward.sources.crash.custom_reward_function.name=not_a_number",
        "trainer.gpu_memory_gib=0.01",
    )
    expected = [
        "Did you mean trainer.seed",
        "Unknown key reward.sources.sum.wieght",
        "top_p=7",
        "ppo_mini_batch_size=5 is more",
        "absent.py",
        "line 9",
        r"line 10(?s:.*)Likewise: \S+ line 11",
        "line 12: the prompt has 619 tokens",
        "absent.jsonl does not exist",
        "not expected to fit",
        "line 13: the gsm8k rule cannot use",
        "not_a_number.*stops it",
        "Cannot make the folder",
    ]
    assert len(checked.problems) == len(expected), checked.err
    for pattern, problem in zip(expected, checked.problems, strict=True):
        assert re.search(pattern, problem), problem


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("M.path=./absent", "no model folder"),
        ("algorithm.adv_estimator=grop", "is not built in"),
        ("data.train_files=null", "must be set"),
        ("data.train_files=absent.jsonl", "does not exist"),
        ("M.custom_chat_template=constant", "leaves the user's message out"),
        ("A.ppo_max_token_len_per_gpu=9", "cannot hold the longest prompt"),
    ],
)
def test_one_mistake_is_one_problem(check, override, said):
    [problem] = check(override).problems
    assert said in problem


@pytest.mark.parametrize("override", ["trainer.sed=1", "A.ppo_mini_batch_size=5"])
def test_it_warns_that_it_went_on_past_an_unknown_key_or_a_conflict(check, override):
    checked = check(override)
    assert len(checked.problems) == 1
    assert "went on past mistakes in the config" in checked.err


def test_a_sample_says_so_and_still_finds_the_one_long_row_and_the_one_bad_truth(check, train, monkeypatch):
    monkeypatch.setattr(survey, "ROW_LIMIT", 200)
    many = [chat_row(i, "x" * (1 + i % 100), data_source="openai/gsm8k") for i in range(2000)]
    many[1234]["prompt"][0]["content"] = "x" * 900
    many[1234]["reward_model"]["ground_truth"] = many[1700]["reward_model"]["ground_truth"] = "many"
    write_rows(train.train_file, many)
    long, truths = check("FN.path=null").problems
    assert "line 1235: the prompt has 919 tokens" in long
    assert "line 1235" in truths and "line 1701" in truths

    checked = check("FN.path=null", "data.filter_overlong_prompts=true", "data.max_prompt_length=69")
    [truth] = checked.problems
    assert "line 1701" in truth and "line 1235" not in truth
    kept = re.search(r"about ([\d,]+) of 2,000 rows.*from a sample of 200", checked.out)[1]
    assert int(kept.replace(",", "")) == pytest.approx(1000, rel=0.15)
    assert "a random 200" in checked.section("Not checked")


@pytest.mark.parametrize("nodes", [1, 4])
def test_a_cluster_is_checked_without_gpus_or_vllm(check, monkeypatch, no_weights, nodes):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "vllm" else find(name, *rest)
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    checked = check(*CLUSTER, f"trainer.nnodes={nodes}")
    assert checked.status == 0
    assert f"({nodes} x 8 Ray actors, FSDP2 over 8); actor in bfloat16, vllm rollout engine" in checked.out
    assert "of 80.0 (assumed" in checked.out
    assert f"{nodes} x 8 GPUs" in checked.section("Not checked") and "vLLM" in checked.section("Not checked")
    if nodes == 1:
        assert "vLLM is not installed" in check("R.name=vllm").problems[0]
        assert "torch sees no GPU" in check(*CLUSTER, "--model").problems[0]


@pytest.mark.stack
def test_a_sweep_is_checked_here_and_nothing_is_submitted(check, train):
    before = files_under(train.folder)
    launcher = ("hydra/launcher=submitit_slurm", "hydra.launcher.partition=gpu", "hydra.sweep.dir=logs")
    checked = check("-m", "data.train_batch_size=40,4", *launcher)
    assert files_under(train.folder) == before
    assert "Too few rows" in checked.err
    assert re.search(r"Sweep job 1(?s:.*)run/train_batch_size=4\n(?s:.*)No problem found", checked.out)
    assert "partitoin" in check("-m", launcher[0], "hydra.launcher.partitoin=gpu").err
    assert "must be 1" in check("-m", launcher[0], "hydra.launcher.nodes=2").err


def test_it_says_what_becomes_of_a_checkpoint(check, train):
    folder = train.folder / "run"
    train("trainer.save_freq=2", folder=folder)
    before = files_under(folder)
    saving, longer = "trainer.save_freq=2", "trainer.total_training_steps=3"
    assert "Nothing to do" in check(saving, "trainer.gpu_memory_gib=16").out
    resumed = check(saving, longer, "trainer.gpu_memory_gib=16")
    assert "would resume after step 2" in resumed.out
    assert re.findall("Changed since.*: (\\S+):", resumed.err) == ["trainer.total_training_steps"]
    assert "other LoRA settings" in check(longer, "M.lora_rank=2").problems[0]
    assert "has finished, with other settings" in check("trainer.total_training_steps=1").problems[0]
    assert "other rows, reward or estimator" in check(longer, "algorithm.adv_estimator=rloo").problems[0]
    on_purpose = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={folder}/global_step_2"]
    assert "past this run's last step" in check(*on_purpose, "trainer.total_training_steps=1").problems[0]
    assert "archive the files" in check("trainer.resume_mode=disable").out
    assert files_under(folder) == before
    next(folder.glob("global_step_2/actor/*.distcp")).write_bytes(b"cut")
    assert "is damaged" in check(longer).problems[0]


def test_a_finished_run_is_known_by_its_images_or_from_a_sample(check, train, vision_folder, monkeypatch):
    def seeing(*other):
        rows = [*map(pictured, range(4)), pictured(4, "Text", images=[]), pictured(5, **dict(other))]
        return parquet(train.folder / "seen.parquet", rows)

    options = [f"M.path={vision_folder('idefics3')}", "trainer.save_freq=1", "trainer.total_training_steps=1"]
    train(*options, seeing(), folder=train.folder / "run")
    whole = check(*options, seeing())
    assert "Nothing to do" in whole.out and "already finished" not in whole.out
    other = seeing(("images", [{"bytes": picture(seed=99), "path": None}]))
    assert "prompts are not those of the saved run" in check(*options, other).err

    monkeypatch.setattr(row_sample, "_MIN_ROWS", 4)
    sampled = check(*options, other)
    assert "Nothing to do" in sampled.section("Start")
    assert "rows are the earlier run's" in sampled.section("Not checked")
    assert "has already finished" in sampled.section("Not checked")


def test_another_critic_or_starting_adapter_is_remarked_on(check, train):
    folder, gae = train.folder / "run", ["algorithm.adv_estimator=gae", "trainer.total_training_steps=1"]
    adapter = train("M.lora_rank=2", "trainer.total_training_steps=1").folder / "final_model/lora_adapter"
    train(*gae, f"M.lora_adapter_path={adapter}", "trainer.save_freq=1", folder=folder)
    assert "will be refused" not in check(*gae, f"M.lora_adapter_path={adapter}").err
    others = [
        f"critic.model.path={shutil.copytree(train.model, train.folder / 'critic')}",
        f"M.lora_adapter_path={shutil.copytree(adapter, train.folder / 'adapter')}",
    ]
    keys = re.findall(r"Unless (\S+)=.* will be refused", check(*gae, *others).err)
    assert keys == ["actor_rollout_ref.model.lora_adapter_path", "critic.model.path"]


def test_a_live_runs_folder_and_models_without_weights_are_problems(check, train):
    bare = shutil.copytree(train.model, train.folder / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    (bare / "training_args.bin").touch()
    (train.folder / "run").mkdir()
    with (train.folder / "run/.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        checked = check(f"M.path={bare}", f"critic.model.path={bare}", "algorithm.adv_estimator=gae")
    policy, critic, live = checked.problems
    assert live.startswith("Another run is writing")
    assert policy.startswith(f"actor_rollout_ref.model.path={bare} holds no weights")
    assert critic.startswith(f"critic.model.path={bare} holds no weights")


def test_the_help_is_the_checks_own_and_repeats_no_key(capsys):
    with pytest.raises(SystemExit):
        main(["+reward.custom_reward_function.reward_kwargs.api_key=sk-0123456789", "--help"])
    shown = "".join(capsys.readouterr())
    assert "--model" in shown and "sk-0123456789" not in shown


def test_a_folder_that_is_not_writable_is_a_problem(check, train, monkeypatch):
    # Permissions do not stop root, who may be running the tests.
    access = os.access
    monkeypatch.setattr(
        os, "access", lambda path, *rest, **more: Path(path) != train.folder and access(path, *rest, **more)
    )
    assert "is not writable" in check().problems[0]


def test_a_run_speaks_of_the_stated_memory_only_where_it_has_less(train):
    def warnings(gib):
        with ExitStack() as stack:
            return " ".join(make_plan(config_of(train, f"trainer.gpu_memory_gib={gib}"), stack).warnings)

    assert "gpu_memory_gib" not in warnings(1)
    assert "gpu_memory_gib=100000, but a device here has" in warnings(100000)


def test_images_count_as_tokens_and_every_bad_one_is_named(check, train, vision_folder, no_weights):
    good = [chat_row(index, "<image>", images=[inline(picture())]) for index in range(4)]
    bad = [["absent.png"], [inline(picture()[:99])], []]
    rows = write_rows(
        train.folder / "seen.jsonl", [*good, *(chat_row(0, "<image>", images=images) for images in bad)]
    )
    checked = check(f"M.path={vision_folder('qwen2_vl')}", f"data.train_files={rows}")
    assert "<|vision_start|>" + "<|image_pad|>" * 6 + "<|vision_end|>" in checked.out
    for words in (
        "line 5: images[0]: there is no file",
        "line 6: images[0] is damaged",
        "line 7: the prompt has 1",
    ):
        assert words in checked.err
