"""The `cohort` command: its help, its dispatch, and files of a user's that are named like our packages."""

import importlib
import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from cohort_rl import main
from cohort_rl.commands import COMMANDS, OVERVIEW, PREPROCESSORS
from tests.cases import ROOT
from tests.local_ray import ray_environment
from tests.runs import REWARDS, TWO, read_lines
from trainer.config.keys import defaults
from trainer.key_reference import cohort_keys, page

HEAVY = {"datasets", "hydra", "jsonschema", "pandas", "pydantic", "ray", "torch", "transformers", "wandb"}


def test_help_imports_nothing_heavy_and_has_examples():
    program = """
import contextlib, io, json, sys
from cohort_rl import main
for words in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        assert main(words) == 0
    print(json.dumps([out.getvalue(), list(sys.modules)]))
"""
    names = [[], ["prep"], *([name] for name in COMMANDS), *(["prep", name] for name in PREPROCESSORS)]
    lines = [["--version"], *([*words, "--help"] for words in names)]
    output = subprocess.check_output([sys.executable, "-c", program, json.dumps(lines)], cwd=ROOT)
    (version, _), *helps = map(json.loads, output.splitlines())
    assert re.fullmatch(r"cohort \d+\.\d+\S*\n", version)
    for words, (text, modules) in zip(names, helps, strict=True):
        typed = " ".join(["cohort", *words])
        assert text.startswith(f"usage: {typed} ") and re.search(f"examples?:\n  {typed} ", text)
        # A preprocessor shows its parser's flags, and has imported its reader by then.
        assert not (HEAVY if words[1:] else HEAVY | {"numpy", "pyarrow"}) & set(modules)


def test_the_help_names_only_keys_that_exist():
    text = OVERVIEW + "".join(command.help for command in COMMANDS.values())
    keys = set(re.findall(r"(?<![\w/])(?:data|actor_rollout_ref|reward|algorithm|trainer)(?:\.\w+)+", text))
    assert len(keys) > 5 and keys <= set(defaults())


@pytest.mark.parametrize("name", ["check", "export", "report", "rescore"])
def test_the_help_has_the_flags_that_the_command_takes(name, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(COMMANDS[name].module).main(["--help"])
    parsers_flags = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    assert main([name, "--help"]) == 0
    assert set(re.findall(r"--[\w-]+", capsys.readouterr().out)) | {"--help"} == parsers_flags


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_gets_its_arguments_and_passes_its_status_on(name, monkeypatch):
    calls, before = [], (sys.argv[:], sys.path[:])
    module = importlib.import_module(COMMANDS[name].module)
    monkeypatch.setattr(module, "main", lambda arguments: calls.append((sys.argv[0], arguments)) or 75)
    assert main([name, "a=[1, 2]", "-m"]) == 75
    assert calls == [(f"cohort {name}", ["a=[1, 2]", "-m"])] and (sys.argv, sys.path) == before


def test_every_preprocessor_is_offered_and_names_the_command_as_typed(tmp_path, capsys):
    scripts = {file.stem for file in (ROOT / "data_prep").glob("*.py") if "\ndef main(" in file.read_text()}
    assert scripts == set(PREPROCESSORS)
    assert main(["prep", "json_output", "--rows", "20", "--local_save_dir", str(tmp_path)]) == 0
    assert (tmp_path / "train.parquet").exists()
    with pytest.raises(SystemExit, match="2"):
        main(["prep", "gsm8k", "--test_fraction", "7"])
    assert "cohort prep gsm8k: error:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("trian a=1", "The nearest is `cohort train`"),
        ("evaluate", "The nearest is `cohort eval`"),
        ("data", "has no 'data'. It takes one of"),
        ("prep GSM", "The nearest is `cohort prep gsm8k`"),
        ("api_key=sk-123 train", "before any key or flag"),
        ("'\x1b[2J'", "has no '\\x1b[2J'"),
        ("", "usage: cohort COMMAND"),
        ("prep", "usage: cohort prep NAME"),
    ],
)
def test_a_wrong_command_is_told_the_remedy(line, words, capsys):
    assert main(shlex.split(line)) == 2
    out, err = capsys.readouterr()
    assert words in err and not out and "sk-123" not in err


def test_the_key_reference_is_whole_and_up_to_date():
    assert sorted(key.name for key in cohort_keys() if key.meaning) == sorted(defaults())
    assert (ROOT / "docs/keys.md").read_text(encoding="utf-8") == page(), "Run make docs."


@pytest.mark.parametrize(
    ("pattern", "status", "words"),
    [
        (
            "actor.optim.LR",
            0,
            "actor_rollout_ref.actor.optim.lr=1e-06  (number ≥ 0)\n    AdamW's learning rate.",
        ),
        ("data.truncation", 0, "data.truncation=error  (error, left, right, middle)\n"),
        ("entropy bonus", 0, "actor.entropy_coeff=0.0"),
        ("balance_batch", 0, "(verl's)\n    No effect, as groups are always balanced"),
        ("trainer.sed", 1, "The nearest is trainer.seed."),
    ],
)
def test_keys_are_found_by_name_or_meaning(pattern, status, words, capsys):
    assert main(["keys", pattern]) == status
    text = "".join(capsys.readouterr())
    assert words in text and "train_files" not in text


SUBMITIT = ["-m", "hydra/launcher=submitit_local"]


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param([], id="one process"),
        pytest.param(SUBMITIT, id="submitit", marks=pytest.mark.stack),
        pytest.param([TWO], id="ray", marks=pytest.mark.stack),
    ],
)
def test_a_users_files_in_the_folder_and_on_the_path_shadow_nothing(train, tmp_path, overrides):
    library = tmp_path / "library"
    for name in ("conf", "data_prep", "reward", "trainer", "workers"):
        (library / name).mkdir(parents=True)
        for file in (library / name / "__init__.py", tmp_path / f"{name}.py"):
            file.write_text("raise SystemExit(f'{__file__} was imported')")
    # Their reward file gets their own trainer.py.
    (tmp_path / "trainer.py").write_text("WHOSE = 'theirs'")
    (tmp_path / "reward.py").write_text(
        f"import trainer\n{REWARDS}\ndef whose(**given):\n"
        "    return {'score': compute_score(**given), 'whose': trainer.WHOSE}\n"
    )
    environment = os.environ | ray_environment(tmp_path / "home")
    environment["PYTHONPATH"] = f"{library}{os.pathsep}{environment['PYTHONPATH']}"
    options = ["FN.path=reward.py", "FN.name=whose", "trainer.default_local_dir=run", "reward.num_workers=1"]
    command = [sys.executable, "-m", "cohort_rl", "train", *train.arguments(*options, *overrides)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    logs = "".join(file.read_text() for file in tmp_path.glob("multirun/**/*_log.err"))
    assert done.returncode == 0, done.stderr + logs
    (dump,) = tmp_path.glob("run/**/2.jsonl")
    assert {line["whose"] for line in read_lines(dump)} == {"theirs"}
