"""What the commands that take keys share: Hydra, sweeps, and errors as messages and exit statuses."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import wraps
from tempfile import TemporaryDirectory
from typing import Any

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from data_prep.errors import DataError
from reward.errors import RewardError
from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.base.secrets import find_secrets, has_secret, scrub
from trainer.cli import command_line, preemption, sweeps
from trainer.cli.compose import compose_directly
from trainer.cli.config_files import reading_config_files
from trainer.config.keys import CONF, flatten
from workers.errors import WorkerError

_CONFIG_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)


@dataclass(frozen=True)
class Job:
    composed: DictConfig
    # The keys on the command line, or in a call's settings.
    typed_keys: list[str]
    # Such as `lr=1e-05,seed=2`. None outside a sweep.
    sweep_name: str | None
    swept_keys: set[str]
    console: Console
    # Closed once the job has been preempted and has said so. What it raises gets to the launcher.
    when_preempted: ExitStack


Work = Callable[[Job], None]


def _run_job(work: Work, composed: DictConfig, overrides: Sequence[str], *, in_sweep: bool) -> int:
    """Run one job, and return its exit status. A user's mistake gets a message and no traceback."""
    console = Console()
    console.hide_secrets(OmegaConf.to_container(composed))
    name, swept, when_preempted = None, set[str](), ExitStack()
    try:
        if in_sweep:
            hydra_config = HydraConfig.get()
            name = sweeps.job_name(hydra_config, overrides)
            swept = sweeps.swept_keys(hydra_config, overrides)
            console.say(f"Sweep job {hydra_config.job.num}: {name}")
        work(Job(composed, list(map(command_line.key_of, overrides)), name, swept, console, when_preempted))
    except preemption.Preempted as stopped:
        console.say(str(stopped))
        when_preempted.close()
        return preemption.EXIT_STATUS
    except (UserError, DataError, RewardError, WorkerError, OSError) as error:
        console.error(str(error))
        return 1
    except Exception:
        # Left to Hydra, the report would repeat the command line with its secrets.
        console.crash()
        return 1
    return 0


def _run_launched_job(work: Work, composed: DictConfig, overrides: Sequence[str]) -> None:
    """Run a job in a separate process, from which only an exception gets back to the launcher."""
    hydra_config = HydraConfig.get()
    sweeps.require_one_task(hydra_config)
    job = f"The job {sweeps.job_name(hydra_config, overrides)}"
    logs = f"Its log, like the other jobs', is in {sweeps.log_folder(hydra_config)}."
    try:
        status = _run_job(work, composed, overrides, in_sweep=True)
    except RuntimeError as refusal:
        raise preemption.Preempted(
            f"{job} saved a checkpoint, and submitit says: {refusal} Run the sweep again to go on, or raise "
            f"hydra.launcher.max_num_timeout or hydra.launcher.timeout_min. {logs}"
        ) from None
    if status == preemption.EXIT_STATUS:
        raise preemption.Preempted(f"{job} saved and stopped. Run the sweep again to go on. {logs}")
    if status:
        raise UserError(f"{job} failed. {logs}")


@contextmanager
def _hydra_reading(arguments: list[str]) -> Iterator[None]:
    """Hydra takes its arguments from `sys.argv`, and with this variable leaves its errors to the caller."""
    original, sys.argv = sys.argv, [sys.argv[0], *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"
    prints, printed = command_line.only_prints(arguments), io.StringIO()
    try:
        with reading_config_files(hide_secrets=prints), redirect_stdout(printed) if prints else nullcontext():
            yield
    finally:
        sys.argv = original
        # With --resolve, a printed config also holds values from the environment.
        print(scrub(printed.getvalue(), list(find_secrets(None))), end="")


def run_command(work: Work, arguments: Sequence[str]) -> int:
    """Do `work` for each job of a command line, and return the exit status."""
    overrides, _ = command_line.split_arguments(arguments)
    statuses: list[int] = []

    @hydra.main(config_path=str(CONF), config_name="ppo_trainer", version_base="1.3")
    @wraps(work)  # Hydra names its jobs after the function's module.
    def job(composed: DictConfig) -> None:
        if sweeps.is_launched_elsewhere(HydraConfig.get()):
            _run_launched_job(work, composed, overrides)
        elif preemption.EXIT_STATUS not in statuses:
            in_sweep = HydraConfig.get().mode == RunMode.MULTIRUN
            statuses.append(_run_job(work, composed, overrides, in_sweep=in_sweep))

    try:
        if (composed := compose_directly(arguments)) is not None:
            return _run_job(work, composed, overrides, in_sweep=False)
        with TemporaryDirectory() as scratch, _hydra_reading(command_line.for_hydra(arguments, scratch)):
            job()
    except KeyboardInterrupt:
        Console().error("Interrupted.")
        return 130
    except preemption.Preempted as stopped:
        Console().say(str(stopped))
        return preemption.EXIT_STATUS
    # submitit reports a refused submission and a lost job as a RuntimeError.
    except (*_CONFIG_ERRORS, UserError, DataError, OSError, RuntimeError) as error:
        Console().error(_unparsed(error, overrides))
        return 1
    return max(statuses, default=0)


def _unparsed(error: Exception, overrides: Sequence[str]) -> str:
    """The line could not be parsed, so any word of a value with a secret may be the secret."""
    values = (override.partition("=")[2] for override in overrides if has_secret(override))
    secrets = find_secrets({"secret": [word for value in values for word in re.findall(r"[\w-]+", value)]})
    return scrub(str(error).partition("\nConfig search path")[0].strip(), list(secrets))


def compose_job(arguments: Sequence[str], values: Mapping[str, Any], console: Console) -> Job:
    """Compose one job for the Python API, from a command line and then from `values` by their dotted keys."""
    overrides, flags = command_line.split_arguments(arguments)
    command_line.require_config_flags(flags)
    values = {key.lstrip("+"): value for key, value in values.items()}
    jobs: list[DictConfig] = []

    @hydra.main(config_path=str(CONF), config_name="ppo_trainer", version_base="1.3")
    def keep(composed: DictConfig) -> None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            raise UserError("A call runs one job. For a sweep, call it in a loop, or use `cohort train -m`.")
        jobs.append(composed)

    try:
        if (composed := compose_directly(arguments)) is None:
            with TemporaryDirectory() as scratch, _hydra_reading(command_line.for_hydra(arguments, scratch)):
                keep()
            composed = jobs[0]
        console.hide_secrets(values)
        for key, value in values.items():
            OmegaConf.update(composed, key, value, force_add=True)
    except _CONFIG_ERRORS as error:
        raise UserError(_unparsed(error, overrides)) from None
    console.hide_secrets(OmegaConf.to_container(composed))
    typed_keys = [*map(command_line.key_of, overrides), *flatten(values)]
    return Job(composed, typed_keys, None, set(), console, ExitStack())
