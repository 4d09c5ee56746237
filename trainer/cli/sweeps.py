"""Give each job of a Hydra sweep separate folders and a name, whichever launcher runs it."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from hydra.conf import HydraConf
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.base.secrets import has_secret, redact
from trainer.cli.command_line import BASIC_LAUNCHER, key_of
from trainer.cli.quoting import quote_override, without_added_quotes
from trainer.config.schema import Config

_LONGEST_NAME = 150


def swept_keys(hydra: HydraConf, overrides: Sequence[str]) -> set[str]:
    parsed = OverridesParser.create().parse_overrides(list(map(quote_override, overrides)))
    swept = {key_of(override.get_key_element()) for override in parsed if override.is_sweep_override()}
    return swept | set(map(key_of, hydra.sweeper.get("params") or ()))


def job_name(hydra: HydraConf, overrides: Sequence[str]) -> str:
    """Name a job, as `lr=1e-05,seed=2`, from the swept keys among the command line's `overrides`."""
    swept = swept_keys(hydra, overrides)
    typed = {key_of(item): item.partition("=")[2] for item in hydra.overrides.task}
    values = {key: without_added_quotes(key, value) for key, value in typed.items() if key in swept}
    short = [key.rpartition(".")[2] for key in values]
    names = short if len(set(short)) == len(short) else list(values)
    settings = [f"{name}={value}" for name, value in zip(names, values.values(), strict=True)]
    exact = ",".join(settings)
    public = ",".join(key_of(setting) if has_secret(setting) else setting for setting in settings)
    safe = re.sub(r"[^\w.,=+-]", "_", public)[:_LONGEST_NAME]
    if safe != exact:
        return f"{safe}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"
    return exact or str(hydra.job.num)


def for_job(config: Config, name: str) -> Config:
    """Add the job's name to the experiment's, and to each folder that the run writes."""
    trainer, run = config.trainer, Path(config.trainer.default_local_dir)
    values = {"trainer.experiment_name": f"{trainer.experiment_name}/{name}"}
    for key in ("default_local_dir", "rollout_data_dir", "validation_data_dir"):
        if path := getattr(trainer, key):
            folder = Path(path)
            folder = run / name / folder.relative_to(run) if folder.is_relative_to(run) else folder / name
            values[f"trainer.{key}"] = str(folder)
    return config.replace(values)


def is_launched_elsewhere(hydra: HydraConf) -> bool:
    """Without -m, Hydra ignores the launcher."""
    return hydra.mode == RunMode.MULTIRUN and hydra.launcher._target_ != BASIC_LAUNCHER


def require_one_task(hydra: HydraConf) -> None:
    if hydra.launcher.get("nodes", 1) * hydra.launcher.get("tasks_per_node", 1) > 1:
        raise UserError(
            "hydra.launcher.nodes and hydra.launcher.tasks_per_node must be 1, since each task would be a "
            "separate trainer. Set trainer.n_gpus_per_node for several workers on a node, and use "
            "recipes/slurm/ray_job.sbatch for several nodes."
        )


def log_folder(hydra: HydraConf) -> str:
    """Return submitit's log folder, up to the part that stands for a job's id."""
    return str(hydra.launcher.get("submitit_folder", hydra.sweep.dir)).partition("%")[0]


def _keep_private(hydra: HydraConf) -> None:
    """Hydra cannot be told to leave out its copy of the config, and submitit's files must carry the job."""
    copy = Path(hydra.sweep.dir, "multirun.yaml")
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.unlink(missing_ok=True)
    copy.symlink_to(os.devnull)
    if is_launched_elsewhere(hydra):
        (folder := Path(log_folder(hydra)).expanduser()).mkdir(0o700, parents=True, exist_ok=True)
        # Any other that exists may be shared on purpose.
        if folder.name == ".submitit":
            folder.chmod(0o700)


class LaunchReport(Callback):
    """What a launcher prints and stores about its jobs."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        hydra = cast(HydraConf, config.hydra)
        tree = OmegaConf.to_container(config)
        if redact(tree) != tree or any(map(has_secret, hydra.overrides.task)):
            _keep_private(hydra)
        if is_launched_elsewhere(hydra):
            Console().say(f"Launching the sweep and waiting for its jobs. Logs: {log_folder(hydra)}")

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        # Hydra prints a failed job's overrides.
        job_return.overrides = [item for item in job_return.overrides or () if not has_secret(item)]
