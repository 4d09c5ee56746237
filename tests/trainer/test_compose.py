"""A command line that only sets keys is composed without a Hydra run, to the same config."""

import pytest
from omegaconf import OmegaConf

from tests.runs import long_form
from trainer.cli.command import run_command
from trainer.cli.compose import compose_directly
from trainer.main_ppo import main


def composed_by_hydra(arguments):
    jobs = []
    assert run_command(jobs.append, [*arguments, "--run"]) == 0
    return jobs[0].composed


@pytest.mark.parametrize(
    "line",
    [
        "",
        "A.optim.lr=1e-5 +trainer.seed=3 ++data.shuffle=false trainer.seed=4 trainer.experiment_name=1.10 "
        "data.val_files=[a,'b,c'] A.optim={betas:[0.5,0.6]} FN.reward_kwargs={a:1} FN.reward_kwargs.b.c=é "
        "M.path=~/x(1) no.such.key=null R.val_kwargs=null R.val_kwargs.n=2 A.optim.betas.0=0.1 "
        "trainer.project_name=${now:%Y} trainer.rollout_data_dir=${trainer.default_local_dir}/dumps",
    ],
    ids=["defaults", "overrides"],
)
def test_direct_composition_equals_hydras(line):
    arguments = list(map(long_form, line.split()))
    ours, theirs = compose_directly(arguments), composed_by_hydra(arguments)
    for resolve in (False, True):
        assert OmegaConf.to_yaml(ours, resolve=resolve) == OmegaConf.to_yaml(theirs, resolve=resolve)


@pytest.mark.parametrize(
    "argument",
    [
        "-m",
        "trainer.seed=1,2",
        "trainer=default",
        "~trainer.seed",
        "hydra.job.chdir=true",
        "trainer.experiment_name=${hydra:job.name}",
        "+names@trainer=mine",
        "++trainer.seed@data=1",
        "trainer.seed=[1",
        "trainer.logger.9=wandb",
    ],
)
def test_anything_but_a_plain_key_is_left_to_hydra(argument):
    assert compose_directly([argument]) is None


def test_one_command_line_does_not_change_the_next():
    usual = compose_directly([]).trainer.seed
    assert compose_directly(["trainer.seed=987"]).trainer.seed == 987
    assert compose_directly([]).trainer.seed == usual != 987


def test_a_long_secret_that_is_mistyped_as_a_flag_is_not_printed(capsys):
    assert main([f"--api_key={'s3cr3t' * 50}", "trainer.seed=1"]) == 1
    error = capsys.readouterr().err
    assert "There is no flag --api_key" in error and "s3cr3t" not in error
