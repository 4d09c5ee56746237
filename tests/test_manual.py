"""The manual's commands and examples run as they are written, on tiny random models.

bash runs each block, with programs that only record their arguments. The recorded commands then run in this
process. A block whose first line is a comment with a file's name is written to that file.
"""

import importlib.util
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import cohort_rl
from cohort_rl.commands import COMMANDS, PREPROCESSORS
from data_prep.rows.reader import read_records
from tests.cases import ROOT
from tests.forked import forking
from tests.obvious import flat, plain_model
from tests.runs import Run, long_form, read_lines, write_rows
from tests.tiny import save_tiny_model
from tests.tiny_vision import save_tiny_vision_model
from trainer.cli.command import run_command
from trainer.cli.command_line import without_launcher
from trainer.config.load import load
from trainer.evaluation.settings import load_settings

PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Added to each command that samples. A tiny model has a token for each byte, so its prompts are longer.
SMALL = "data.max_response_length=4 data.max_prompt_length=1024 data.val_max_samples=4"
# Added to those of a page whose runs are long as well.
SHORT = {
    "README": "trainer.total_training_steps=2",
    "configuration": "trainer.total_training_steps=1",
    "checkpoints": "data.train_batch_size=1 R.n=2",
    "images": "trainer.total_training_steps=1",
}
# What `...` stands for.
REST = f"""
    data.train_files=data/gsm8k/train.parquet data.train_batch_size=4 M.path={SMOLLM} A.ppo_mini_batch_size=4
    R.n=4 algorithm.adv_estimator=grpo trainer.total_training_steps=1 trainer.save_final_model=true
    trainer.default_local_dir=run
"""
# The example's filter keeps no group without a score above zero, which GSM8K's rule gives no random model.
MORE = {"algorithms": "FN.path=my_reward.py"}
# These pages have several jobs, and `...` gives them all one folder.
MORE |= dict.fromkeys(["rewards", "sampling"], "trainer.resume_mode=disable")

# Commands that match are composed and validated, and go no further. `cohort check` needs none of these.
ONLY_COMPOSED = {
    r"\b(server_)?url=": "needs a server",
    r"n_gpus_per_node=[2-9]|hybrid_engine=false": "needs GPUs or Ray",
}
NOT_RUN = {
    "make quickstart": "installs; it then runs the README's own `cohort train`",
    "make test": "runs this test",
    "source .venv/bin/activate": "is the shell's",
    "vllm serve": "starts a server; tests/stack does",
}
# Public sets need the network, so these read a file with their columns.
DOWNLOADS = {"gsm8k": "gsm8k.jsonl", "dapo_math": "dapo.jsonl"}

SHELL = """
record() { printf '%s\\0' "$@" $'\\n' >> "$RECORD"; }
cohort() { record cohort "$@"; }
python() { record python "$@"; }
make() { record make "$@"; }
source() { record source "$@"; }
vllm() { record vllm "$@"; }
sbatch() {
    while [[ $1 == --* ]]; do shift; done
    test -f "$1"
    NNODES=2 NGPUS_PER_NODE=8 bash "${@:2}"
}
"""
# Recipes `exec` this one, so it has to be a file.
PYTHON3 = """#!/bin/bash\nprintf '%s\\0' python "$@" $'\\n' >> "$RECORD"\n"""
BY_MODULE = {command.module: name for name, command in COMMANDS.items()}


def blocks(name):
    """Each fenced block's language, text, and the file that it is, if any."""
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", PAGES[name].read_text(), re.S | re.M):
        file = re.match(r"# ([\w/]+\.(?:py|yaml|sh))\n", text)
        yield language, text, file and Path(file[1])


def commands_in(block):
    """With only these programs at hand, any other fails the block."""
    programs, record = Path("bin").resolve(), Path("record").resolve()
    if not programs.exists():
        programs.mkdir()
        for name in ("bash", "basename"):
            (programs / name).symlink_to(shutil.which(name))
        (programs / "python3").write_text(PYTHON3)
        (programs / "python3").chmod(0o755)
    record.write_text("")
    subprocess.run(["bash", "-euc", SHELL + block], env={"PATH": str(programs), "RECORD": record}, check=True)
    commands = [line.split("\0") for line in record.read_text().split("\0\n\0")[:-1]]
    assert commands, block
    return [
        ["cohort", BY_MODULE[words[2]], *words[3:]] if words[:2] == ["python", "-m"] else words
        for words in commands
    ]


def keys(*texts):
    return [long_form(word) for word in " ".join(texts).split()]


def validate(command, arguments):
    read = load_settings if command == "eval" else load
    arguments = without_launcher([word for word in arguments if word != "--model"])
    assert run_command(lambda job: read(job.composed, job.typed_keys), arguments) == 0, arguments


def carry_out(page, words):
    line = " ".join(words)
    if line.startswith(tuple(NOT_RUN)):
        return
    if words[0] == "python":
        (script,) = words[1:]
        runpy.run_path(script, run_name="__main__")
        return
    assert words[0] == "cohort", f"Run this, or list it with a reason: {line}"
    command, *arguments = words[1:]
    if "..." in arguments:
        arguments = [*keys(REST, MORE.get(page, "")), *(word for word in arguments if word != "...")]
    if command in ("train", "check", "eval"):
        validate(command, arguments)
        needs_only_this_machine = command == "check" and "--model" not in arguments
        if not needs_only_this_machine and any(re.search(pattern, line) for pattern in ONLY_COMPOSED):
            return
        arguments += keys(SMALL, SHORT.get(page, ""))
    elif command == "prep" and arguments[0] in DOWNLOADS:
        arguments += ["--local_dataset_path", DOWNLOADS[arguments[0]]]
    assert cohort_rl.main([command, *arguments]) == 0, line


def follow(page):
    """Do what the page says, in the current folder."""
    for _, text, file in blocks(page):
        if file:
            file.parent.mkdir(exist_ok=True)
            file.write_text(text)
    for language, text, file in blocks(page):
        assert file or language in ("bash", "json", "text", "diff"), f"Name this block's file:\n{text}"
        if language == "bash" and not file:
            for words in commands_in(text):
                carry_out(page, words)


@pytest.fixture(scope="module", autouse=True)
def offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        for name in ("WANDB_PROJECT", "WANDB_NAME", "RAY_ADDRESS"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="module")
def guide(tmp_path_factory, offline):
    """The folder in which the guide was followed. transformers takes a folder before a hub name."""
    folder = tmp_path_factory.mktemp("guide")
    save_tiny_model(folder / SMOLLM)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        follow("guide")
    return folder


def test_the_guide_prepares_trains_and_reports(guide):
    rows = [len(list(read_records(guide / f"data/{part}.parquet"))) for part in ("train", "test")]
    assert rows == [54, 6]
    run = Run(0, "", "", guide / "runs/chat")
    assert run.series("step") == list(range(11)) and len(run.series("reward/words/mean")) == 10
    assert len(run.series("val-core/sharegpt/reward/mean@1")) == 3
    assert all(line["gts"].startswith("Many people like") for line in run.dump(10))
    assert (run.folder / "best_checkpointed_iteration.txt").read_text().strip() in ("5", "10")
    assert "<html" in (guide / "report.html").read_text()


def test_the_guide_rescores(guide):
    lines = read_lines(guide / "penalised/rollouts/10.jsonl")
    expected = [line["old_score"] - 0.5 * (not line["response_ended"]) for line in lines]
    assert [line["score"] for line in lines] == pytest.approx(expected)
    assert not all(line["response_ended"] for line in lines)


def test_the_guide_exports_and_evaluates_the_trained_model(guide):
    assert not torch.equal(*(flat(plain_model(guide / name).parameters()) for name in (SMOLLM, "my_model")))
    run = guide / "runs/chat"
    for evaluation, step in ((1, 0), (2, 10)):
        ours, theirs = (
            [(line["output"], line["score"]) for line in read_lines(run / file)]
            for file in (f"eval/{evaluation}/samples/0.jsonl", f"validation/{step}.jsonl")
        )
        assert ours == theirs


@pytest.mark.parametrize(
    "line",
    [
        "rescore runs/chat --config-path runs/chat --config-name config",
        "eval --config-path runs/chat --config-name config",
        "eval --config-dir configs --config-name chat",
    ],
)
def test_a_runs_config_serves_other_commands_without_a_warning(line, desk, capsys):
    assert cohort_rl.main(line.split()) == 0
    assert capsys.readouterr().err == ""


def test_the_guides_check_sees_that_its_run_has_finished(desk, capsys):
    carry_out("guide", ["cohort", "check", "--config-dir", "configs", "--config-name", "chat"])
    assert "Nothing to do" in capsys.readouterr().out


def test_a_run_says_what_it_will_not_do(train, capsys):
    run = train(f"data.val_files={train.val_file}", "trainer.save_final_model=false")
    assert "Warning: This run saves no weights" in run.err
    assert "only before training (trainer.test_freq)" in run.out
    assert cohort_rl.main(["export", str(run.folder), "out"]) == 1
    assert "no checkpoint, and no final model" in capsys.readouterr().err

    run = train(f"data.val_files={train.val_file}", "trainer.test_freq=2")
    assert (
        "saves no weights" not in run.err and "before training, every 2 steps, and after the last" in run.out
    )
    assert cohort_rl.main(["export", str(run.folder), "out"]) == 1
    assert str(run.folder / "final_model") in capsys.readouterr().err


@pytest.fixture
def desk(guide, tmp_path, monkeypatch):
    """A copy of the guide's folder, with the files that the other pages take for granted."""
    monkeypatch.chdir(shutil.copytree(guide, tmp_path / "desk", symlinks=True))
    Path("recipes").symlink_to(ROOT / "recipes")
    Path("Qwen").mkdir()
    for size in ("0.5B", "1.5B"):
        Path(f"Qwen/Qwen2.5-{size}-Instruct").symlink_to(guide / SMOLLM)
    sums = [(f"What is {n} and 1?", str(n + 1)) for n in range(300)]
    write_rows("gsm8k.jsonl", [{"question": text, "answer": f"Add.\n#### {total}"} for text, total in sums])
    write_rows("dapo.jsonl", [{"problem": text, "answer": total} for text, total in sums])
    carry_out("", ["cohort", "prep", "gsm8k", "--local_save_dir", "data/gsm8k"])


def raw_data():
    talks = [f"\n\nHuman: Count to {n}.\n\nAssistant:" for n in range(10)]
    Path("hh-rlhf/harmless-base").mkdir(parents=True)
    pairs = [{"chosen": f"{talk} Yes.", "rejected": f"{talk} No."} for talk in talks]
    write_rows("hh-rlhf/harmless-base/train.jsonl", pairs)
    row, custom = (json.loads(text) for language, text, _ in blocks("data") if language == "json")
    write_rows("mine.jsonl", [custom, custom | {"prompt": "Where is Iris?"}])
    write_rows("data/gsm8k/train.parquet", [row] * 4)
    carry_out("", ["cohort", "check", "..."])
    function = {"name": "f", "parameters": {"type": "dict", "properties": {"size": {"type": "float"}}}}
    asked = {f"q{n}": [[{"role": "user", "content": f"Size {n}."}]] for n in range(2)}
    write_rows(
        "questions.jsonl", [{"id": n, "question": q, "function": [function]} for n, q in asked.items()]
    )
    write_rows("answers.jsonl", [{"id": n, "ground_truth": [{"f": {"size": [1]}}]} for n in asked])


def sentiment_model():
    save_tiny_model(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        auto_class=AutoModelForSequenceClassification,
        id2label={0: "NEGATIVE", 1: "POSITIVE"},
    )


NEEDS = {
    "data": raw_data,
    "rewards": sentiment_model,
    "images": lambda: save_tiny_vision_model(
        Path("HuggingFaceTB/SmolVLM-256M-Instruct").resolve(), "idefics3"
    ),
}
# For every page with commands: patterns of the files that they leave, and texts that they print.
RESULTS = {
    "README": (["checkpoints/cohort/quickstart/final_model/*.safetensors"], ["No problem", "Wrote report"]),
    "agents": (["run/final_model"], ["function, which may give the reward"]),
    "algorithms": (["run/final_model"], ["above_zero of", "reinforce of", "filtered, in rounds"]),
    "check": ([], ["32 workers on cuda", "Export equals policy"]),
    "checkpoints": (["exported/model.safetensors"], []),
    "configuration": (
        ["checkpoints/verl_examples/first/final_model", "checkpoints/cohort/quickstart/seed=2,*/final_model"],
        ["Sweep job 3"],
    ),
    "data": (
        [f"data/{name}/test.parquet" for name in ("hh/rl", "chats", "dapo", "json", "mine", "bfcl")],
        ["No problem"],
    ),
    "dataflow": ([], []),
    "evaluation": (["runs/chat/eval/3", "runs/chat/eval/*global_step_5*/1/metrics.jsonl"], ["pass@8"]),
    "images": (["checkpoints/cohort/smolvlm_shapes_lora/metrics.jsonl"], ["the vision tower is frozen"]),
    "judges": ([], []),
    "lora": (["merged/model.safetensors", "adapter/adapter_model.safetensors"], []),
    "memory": ([], ["in GiB, of 40"]),
    "recipes": (["data/complex_json/train.parquet"], []),
    "report": (["run/rollouts/1.jsonl"], ["Wrote report"]),
    "rescore": (["rescored/1/rollouts/10.jsonl", "rescored/2/validation/10.jsonl"], ["Wrote report"]),
    "rewards": (
        ["run/earlier_runs/2"],
        ["compute_score of my_reward.py", "distilbert", "maths", "0.2 x short"],
    ),
    "sampling": (["run/earlier_runs/1"], []),
    "scaling": ([], []),
    "slurm": ([], ["16 workers on cuda", "Sweep job 2"]),
}


@pytest.mark.stack
@pytest.mark.parametrize("page", RESULTS)
def test_a_pages_commands_run(page, desk, capsys):
    if page in NEEDS:
        NEEDS[page]()
    follow(page)
    files, texts = RESULTS[page]
    out = capsys.readouterr().out
    assert [pattern for pattern in files if not list(Path().glob(pattern))] == []
    assert [text for text in texts if text not in out] == [], out


# Their examples are programs, which tests/api/ and tests/test_installed.py run.
TESTED_ELSEWHERE = ("python", "trl")


def test_every_page_with_commands_is_followed():
    with_code = {name for name in PAGES if any(kind in ("bash", "python") for kind, _, _ in blocks(name))}
    assert with_code == {"guide", *RESULTS, *TESTED_ELSEWHERE}


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_the_prose_exist_with_their_flags(page):
    for command in re.findall(r"`((?:cohort|python3? -m) [^`]+)`", PAGES[page].read_text()):
        program, *words = command.split()
        if program != "cohort":
            module = words[1]
        elif words[0] == "prep":
            module = "data_prep" if words[1] == "NAME" else PREPROCESSORS[words[1]].module
        else:
            module = COMMANDS[words[0]].module
        source = Path(importlib.util.find_spec(module).origin).read_text()
        if others := {flag for flag in words if flag.startswith("--") and f'"{flag}"' not in source}:
            # Another module may have added them.
            asking, environment = [sys.executable, "-m", module, "--help"], forking(os.environ, module)
            shown = subprocess.check_output(asking, env=environment, text=True, cwd=ROOT)
            assert others <= set(shown.split()), command
