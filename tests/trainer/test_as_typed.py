"""Names and paths mean what the user typed, on the command line, in sweeps and in config files."""

import shutil
from pathlib import Path

import pytest

from cohort_rl.dispatch import main as cohort
from tests.runs import long_form, write_rows
from trainer.cli.command import run_command
from trainer.cli.sweeps import for_job
from trainer.config.load import load

REQUIRED = ["data.train_files=rows.jsonl", "M.path=model", "algorithm.adv_estimator=grpo", "R.n=2"]
NAMES = ["1.10", "007", "1e5", "true", "1_000"]
ODD = "~/my runs (old)/[é] 日本"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(tmp_path)
    return folder


def configs(*arguments, status=0):
    """Of the jobs of a command line."""
    job_configs = []

    def work(job):
        config = load(job.composed, job.typed_keys).config
        job_configs.append(for_job(config, job.sweep_name) if job.sweep_name else config)

    assert run_command(work, list(map(long_form, (*REQUIRED, *arguments)))) == status
    return job_configs


def test_a_name_stays_as_typed():
    names = [
        "trainer.project_name=true",
        "trainer.experiment_name=1.10",
        f"data.extra_keys=[{','.join(NAMES)}]",
    ]
    (config,) = configs(*names, "A.optim.lr=1e-5")
    assert config.trainer.default_local_dir == "checkpoints/true/1.10" and config.data.extra_keys == NAMES
    assert config.actor_rollout_ref.actor.optim.lr == 1e-5


@pytest.mark.parametrize("sweep", ["1.1,1.10", "choice(1.1,1.10)"])
def test_swept_names_stay_apart(sweep):
    jobs = configs("-m", f"trainer.project_name={sweep}", "trainer.experiment_name=007")
    assert [job.trainer.default_local_dir for job in jobs] == [
        f"checkpoints/{name}/007/project_name={name}" for name in ("1.1", "1.10")
    ]


def test_a_name_in_a_file_stays_as_typed():
    names = [*NAMES, "no", "12:30"]
    Path("mine.yaml").write_text(
        "defaults: [ppo_trainer, _self_]\ntrainer: {experiment_name: 1.10, seed: 12}\n"
        f"data: {{extra_keys: [{', '.join(names)}]}}\n"
        "reward: {custom_reward_function: {reward_kwargs: {name: 1.10}}}"
    )
    (config,) = configs("-cd", ".", "-cn", "mine")
    assert (config.trainer.experiment_name, config.trainer.seed, config.data.extra_keys) == (
        "1.10",
        12,
        names,
    )
    assert config.reward.custom_reward_function.reward_kwargs == {"name": 1.1}


def test_names_in_a_files_groups_and_sweep_stay_as_typed():
    Path("names").mkdir()
    Path("names/first.yml").write_text("experiment_name: 1.10")
    Path("mine.yaml").write_text(
        "defaults: [ppo_trainer, names@trainer: first, _self_]\n"
        "reward:\n  sources:\n    007: {rule: gsm8k, data_sources: [2.50]}\n"
        "hydra:\n  sweeper:\n    params:\n      trainer.project_name: 2.0,2.00"
    )
    jobs = configs("-m", "-cd", ".", "-cn", "mine")
    assert [job.trainer.default_local_dir.split("/")[1:3] for job in jobs] == [
        ["2.0", "1.10"],
        ["2.00", "1.10"],
    ]
    assert jobs[0].reward.sources["007"].data_sources == ["2.50"]


def test_a_path_needs_no_quotes():
    paths = [ODD, "[old]", "[a]/[b]", "run(2)", "it's", "lr=0.1/a#b&c", "{x}", "a]", "C:\\rows"]
    (config,) = configs(
        *(f"reward.sources.s{i}.custom_reward_function.path={path}" for i, path in enumerate(paths))
    )
    assert [source.custom_reward_function.path for source in config.reward.sources.values()] == paths


def test_lists_mappings_quotes_and_interpolations_keep_their_meaning():
    (config,) = configs(
        f"data.val_files=[{ODD}/a.jsonl, 'b,c.jsonl']",
        "trainer.default_local_dir='x,y'",
        "trainer.rollout_data_dir=${trainer.default_local_dir}/é",
        "trainer.validation_data_dir=null",
        f"FN.reward_kwargs={{file:{ODD},weights:[1,2.5],strict:true}}",
    )
    assert config.data.val_files == [f"{ODD}/a.jsonl", "b,c.jsonl"]
    assert (config.trainer.rollout_data_dir, config.trainer.validation_data_dir) == ("x,y/é", None)
    kwargs = config.reward.custom_reward_function.reward_kwargs
    assert kwargs == {"file": ODD, "weights": [1, 2.5], "strict": True}


@pytest.mark.parametrize(
    "mistake", ["trainer.rollout_data_dir=false", "data.val_files=[a,b", "FN.reward_kwargs.weights=[1,2"]
)
def test_a_mistake_does_not_become_a_text(mistake):
    assert not configs(mistake, status=1)


@pytest.mark.parametrize("flags", [f"-cd|{ODD}|-cn|mine", f"--config-dir={ODD}|--config-name=mine.yml"])
def test_a_config_may_end_in_yml_in_any_folder(flags):
    (folder := Path(ODD).expanduser()).mkdir(parents=True)
    (folder / "mine.yml").write_text("defaults: [ppo_trainer, _self_]\ntrainer: {seed: 77}")
    assert configs(*flags.split("|"))[0].trainer.seed == 77


def test_a_config_in_another_encoding_is_refused(capsys):
    Path("mine.yml").write_text("trainer: {experiment_name: été}", encoding="cp1252")
    configs("-cd", ".", "-cn", "mine", status=1)
    assert "mine.yml is not UTF-8" in capsys.readouterr().err


def test_hydras_folder_may_be_at_home(home):
    configs("-m", "hydra.sweep.dir=~/my sweeps")
    assert (home / "my sweeps/multirun.yaml").exists() and not Path("~").exists()


@pytest.mark.parametrize(
    "command",
    [
        "train trainer.default_local_dir=URL",
        "train data.val_files=[a.jsonl,URL]",
        "train reward.sources.own.custom_reward_function.path=URL",
        "train -m hydra.sweep.dir=URL",
        "train --config-dir URL",
        "check trainer.default_local_dir=URL",
        "eval data.val_files=a.jsonl eval.output_dir=URL",
        "export global_step_1 URL",
        "report . -o URL",
        "report URL",
        "rescore URL",
        "rescore 1.jsonl -o URL",
        "prep json_output --local_save_dir URL",
        "prep gsm8k --local_dataset_path URL",
    ],
)
def test_a_url_is_refused_and_makes_no_folder(command, capsys):
    write_rows("1.jsonl", [{"input": "a", "output": "b", "score": 1}])
    name, *rest = command.replace("URL", "s3://bucket/run").split()
    # A model that cannot be mistaken for a name on the hub.
    keys = map(long_form, [*REQUIRED, "M.path=./model"] if name in ("train", "check", "eval") else [])
    try:
        assert cohort([name, *keys, *rest]) == 1
        message = capsys.readouterr().err
    except SystemExit as exit:
        message = str(exit)
    assert "s3://... is a URL" in message and "Traceback" not in message and not Path("s3:").exists()


@pytest.mark.stack
def test_every_command_works_in_an_odd_folder(train, model_folder):
    folder = Path(ODD).expanduser()
    shutil.copytree(model_folder(), folder / "model")
    shutil.copy("rewards.py", folder)
    assert cohort(["prep", "json_output", "--rows", "10", "--local_save_dir", ODD]) == 0
    reward = [f"FN.path={ODD}/rewards.py", "reward.num_workers=1"]
    keys = [
        f"M.path={ODD}/model",
        f"data.train_files={ODD}/train.parquet",
        f"data.val_files=[{ODD}/test.parquet]",
    ]
    keys = train.arguments(*reward, *keys, f"trainer.default_local_dir={ODD}/lr=1", "trainer.save_freq=1")
    step = f"{ODD}/lr=1/global_step_1"
    resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={step}"]
    for command in (
        ["train", *keys, "trainer.total_training_steps=1"],
        ["train", "--config-path", f"{ODD}/lr=1", "-cn", "config", *resume, "trainer.total_training_steps=2"],
        ["export", step, f"{ODD}/exported"],
        ["eval", *keys, long_form(f"M.path={ODD}/exported"), f"eval.output_dir={ODD}/scores"],
        ["rescore", f"{ODD}/lr=1", "-o", f"{ODD}/again", *map(long_form, reward)],
        ["report", f"{ODD}/lr=1", "-o", f"{ODD}/page.html"],
    ):
        assert cohort(command) == 0, command
    for made in ("lr=1/global_step_2", "scores/1/metrics.jsonl", "again/rollouts/2.jsonl", "page.html"):
        assert (folder / made).exists()
    assert not Path("~").exists()
