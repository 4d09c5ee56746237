"""Secrets stay out of all that a command writes, and nothing else is hidden. Every credential is made up."""

import json
import stat
from pathlib import Path

import pytest
from hydra.types import RunMode
from omegaconf import OmegaConf

from tests.reports import make_report, response, write_run
from tests.runs import chat_row, write_rows
from trainer import rescore
from trainer.base.console import Console
from trainer.base.secrets import REDACTED, find_secrets, has_secret, redact, scrub
from trainer.cli.command import run_command
from trainer.cli.sweeps import LaunchReport
from trainer.config.keys import defaults, nest

KEY = "zq81-made-up-Xw47Lk20"
SIGNATURE = "9f2c41d07be35a68c1e04f7d"
SIGNED = f"https://bucket.example/a.json?X-Amz-Expires=600&X-Amz-Signature={SIGNATURE}"
KWARGS = "reward.custom_reward_function.reward_kwargs"


def files_with(folder, *texts):
    files = filter(Path.is_file, folder.rglob("*"))
    return [file for file in files if any(text.encode() in file.read_bytes() for text in texts)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("api_key_backup", "hunter2"),
        ("judge_pass", "hunter"),
        ("PGPASSWORD", "hunter"),
        ("client_secret_v2", "hunter"),
        ("acme_key", KEY),
        ("db_pw", 48151623),
        ("reward_token", "Zq81Xw47Lk20Mn93Bv56"),
        ("target_key", "sk-made-up-81x47"),
        ("judge", "sk-proj-Zq81Xw47Lk20Mn93Bv56Cd"),
        ("token_env", KEY),
    ],
)
def test_a_credential_is_hidden(name, value):
    assert redact({name: value}) == {name: REDACTED}
    assert has_secret(f"+{KWARGS}.{name}={value}") and has_secret(f"{KWARGS}={{{name}:{value}}}")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("target_key", "solution"),
        ("rubric_key", "final_answer"),
        ("output_keys", ["gpt4o_answer_2024", "label"]),
        ("eos_token", "<|end_of_text_1|>"),
        ("yes_token", "Yes"),
        ("first_pass", "strict"),
        ("judge_tokens", 2048),
        ("pass_threshold", 0.5),
        ("password_file", "/run/judge.txt"),
        ("token_env", "JUDGE_TOKEN"),
        ("url", "https://judge.example/v1?page_key=next&model=large-2"),
        ("library", "sk-learn-compatible-estimators"),
    ],
)
def test_an_ordinary_setting_is_shown(name, value):
    assert redact({name: value}) == {name: value}
    assert scrub(f"got {value}", list(find_secrets({name: value}))) == f"got {value}"


def test_no_default_counts_as_a_secret():
    tree = nest(dict(defaults()))
    assert redact(tree) == tree


@pytest.mark.parametrize("name", ["X-Amz-Signature", "X-Goog-Signature", "Signature", "sig"])
def test_a_signed_url_loses_its_signature_alone(name):
    url = f"https://bucket.example/a.json?Expires=600&{name}="
    assert redact({"rubric": url + SIGNATURE}) == {"rubric": url + REDACTED}
    assert scrub(f"403 for {url}{SIGNATURE} again", []) == f"403 for {url}{REDACTED} again"


def test_a_password_that_is_a_word_leaves_other_words_whole():
    secrets = list(find_secrets({"password": "solution"}))
    assert scrub("solution_ok, solutions, 'solution'", secrets) == f"solution_ok, solutions, '{REDACTED}'"


@pytest.mark.parametrize(
    "quoted", ["zq81/made+up'Xw47", "zq81%2Fmade%2Bup%27Xw47", "zq81/made+...", "...de+up'Xw47"]
)
def test_a_secret_is_found_encoded_and_cut_short(monkeypatch, capsys, quoted):
    monkeypatch.setenv("JUDGE_API_KEY", "zq81/made+up'Xw47")
    Console().error(f"401 for {quoted} there")
    assert capsys.readouterr().err.replace("...", "") == f"Error: 401 for {REDACTED} there\n"


def test_a_long_sample_is_not_cut_inside_a_secret(monkeypatch, capsys):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    Console().table({"Response": "x " * 292 + KEY + " y" * 900})
    assert "zq81" not in capsys.readouterr().out


def test_a_traceback_has_no_secret(monkeypatch, capsys):
    def work(_):
        raise KeyError(KEY, SIGNED)

    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    assert run_command(work, []) == 1
    err = capsys.readouterr().err
    assert f"KeyError: ('{REDACTED}'" in err and KEY not in err and SIGNATURE not in err


def test_a_key_typed_as_a_flag_is_not_repeated(capsys):
    assert run_command(print, [f"--{KWARGS}.api_key={KEY}"]) == 1
    err = capsys.readouterr().err
    assert "without dashes" in err and KEY not in err


def test_a_printed_config_hides_those_of_files_and_of_the_environment(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    kwargs = {"judge_pass": "hunter", "note": "${oc.env:JUDGE_API_KEY}", "target_key": "solution"}
    tree = {"defaults": ["ppo_trainer", "_self_"], **nest({KWARGS: kwargs})}
    (tmp_path / "mine.yaml").write_text(json.dumps(tree))
    assert run_command(print, ["-cd", str(tmp_path), "-cn", "mine", "--cfg", "job", "--resolve"]) == 0
    shown = OmegaConf.select(OmegaConf.create(capsys.readouterr().out), KWARGS)
    assert shown == {"judge_pass": REDACTED, "note": REDACTED, "target_key": "solution"}


def test_hydras_folder_has_no_secret(tmp_path):
    seen = []
    arguments = ["-m", f"hydra.sweep.dir={tmp_path}", f"{KWARGS}.api_key={KEY}"]
    assert run_command(lambda job: seen.append(OmegaConf.select(job.composed, KWARGS)), arguments) == 0
    assert seen == [{"api_key": KEY}] and not files_with(tmp_path, KEY)


def test_only_their_owner_can_read_submitted_jobs_that_carry_a_secret(tmp_path):
    launcher = {"_target_": "submitit", "submitit_folder": f"{tmp_path}/.submitit/%j"}
    hydra = {"launcher": launcher, "sweep": {"dir": str(tmp_path)}, "overrides": {"task": []}}
    config = OmegaConf.create({"hydra": hydra, "api_key": KEY})
    config.hydra.mode = RunMode.MULTIRUN
    LaunchReport().on_multirun_start(config)
    assert stat.S_IMODE((tmp_path / ".submitit").stat().st_mode) == 0o700


LEAKY = """
import os

def compute_score(solution_str, extra_info, target_key, **_):
    key = os.environ["JUDGE_API_KEY"]
    if extra_info["index"] == 1:
        raise PermissionError(f"401 for {key} at {extra_info['rubric']}")
    return {"score": sum(solution_str.encode()), "solution_ok": 1, "note": f"sent {key}", f"uses of {key}": 1}
"""


def test_nothing_that_a_run_writes_has_a_credential_of_the_environment(train, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    (tmp_path / "leaky.py").write_text(LEAKY)
    rows = [chat_row(i, f"See {SIGNED}", extra_info={"index": i, "rubric": SIGNED}) for i in range(10)]
    reward = ["FN.path=leaky.py", "FN.reward_kwargs.target_key=solution", "reward.num_workers=1"]
    reward += ["reward.on_failure=skip", "reward.max_failure_ratio=0.5"]
    run = train(
        *reward,
        *(f"data.train_files={write_rows('rows.jsonl', rows)}", "data.shuffle=false"),
        *("trainer.total_training_steps=1", "trainer.save_freq=1", "trainer.log_train_generations=1"),
        # The buffer then holds groups that have been scored.
        *("algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=score"),
        *(
            "data.gen_batch_size=8",
            "R.partial_rollout=true",
            "R.max_staleness=1",
            "trainer.logger=[console,wandb]",
        ),
    )
    assert f"401 for {REDACTED}" in run.err
    assert KEY not in run.out + run.err and SIGNATURE not in run.out + run.err
    assert f"sent {REDACTED}" in (run.folder / "global_step_1/buffer.json").read_text()
    assert list(run.folder.glob("wandb/*/files/media/table/train/*"))
    assert not files_with(run.folder, KEY, SIGNATURE)
    assert run.dump(1)[0]["solution_ok"] == 1

    assert rescore.main([str(run.folder), "-o", "again", *train.arguments(*reward)]) == 0
    assert "where its rows had a secret" in train._capsys.readouterr().err
    assert not files_with(tmp_path / "again", KEY, SIGNATURE)


def test_a_report_hides_what_an_earlier_version_left_in_a_run(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    write_run(run := tmp_path / "run")
    write_rows(run / "warnings.jsonl", [{"step": 1, "text": f"401 for {KEY}"}])
    write_rows(run / "rollouts/1.jsonl", [response(1, 0, 0, note=f"sent {KEY} to {SIGNED}")])
    page = make_report(tmp_path, run).read_text(encoding="utf-8")
    assert "401 for " in page and "sent " in page and KEY not in page and SIGNATURE not in page
