"""Give each job of a Hydra sweep folders and a name of its own."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from hydra.conf import HydraConf
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from trainer.config.command_line import key_of
from trainer.config.schema import Config
from trainer.config.secrets import REDACTED, is_secret_name, redact

_LONGEST_NAME = 150


def job_name(hydra: HydraConf, overrides: Sequence[str]) -> str:
    """Such as `lr=1e-05,seed=2`, from the swept keys among the command line's `overrides`."""
    parsed = OverridesParser.create().parse_overrides(list(overrides))
    swept = {key_of(override.get_key_element()) for override in parsed if override.is_sweep_override()}
    swept |= set(map(key_of, hydra.sweeper.get("params") or ()))
    values = {key_of(item): item.partition("=")[2] for item in hydra.overrides.task if key_of(item) in swept}
    short = [key.rpartition(".")[2] for key in values]
    names = short if len(set(short)) == len(short) else list(values)
    exact = ",".join(f"{name}={value}" for name, value in zip(names, values.values(), strict=True))
    safe = re.sub(r"[^\w.,=+-]", "_", ",".join(map(_without_secret, exact.split(","))))[:_LONGEST_NAME]
    if safe != exact:
        return f"{safe}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"
    return exact or str(hydra.job.num)


def for_job(config: Config, name: str) -> Config:
    trainer, run = config.trainer, Path(config.trainer.default_local_dir)
    folders = {
        "trainer.default_local_dir": trainer.default_local_dir,
        "trainer.rollout_data_dir": trainer.rollout_data_dir,
        "trainer.validation_data_dir": trainer.validation_data_dir,
    }

    def for_this_job(folder: Path) -> Path:
        return run / name / folder.relative_to(run) if folder.is_relative_to(run) else folder / name

    own = {key: str(for_this_job(Path(folder))) for key, folder in folders.items() if folder}
    return config.replace(own | {"trainer.experiment_name": f"{trainer.experiment_name}/{name}"})


def redact_sweep_record(hydra: HydraConf) -> None:
    """Hydra writes the command line and the config of every sweep to a file, and has no switch for that."""
    path = Path(hydra.sweep.dir) / "multirun.yaml"
    if path.exists():
        record = redact(OmegaConf.to_container(OmegaConf.load(path)))
        record["hydra"]["overrides"]["task"] = list(
            map(_without_secret, record["hydra"]["overrides"]["task"])
        )
        record["hydra"]["job"].pop("override_dirname", None)
        OmegaConf.save(record, path)


def _without_secret(override: str) -> str:
    # A value in braces has names of its own.
    names = [key_of(override), *re.findall(r"([\w-]+)\s*:", override)]
    return f"{key_of(override)}={REDACTED}" if any(map(is_secret_name, names)) else redact(override)
