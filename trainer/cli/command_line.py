"""Prepare a user's arguments for Hydra."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from omegaconf import OmegaConf

from data_prep.paths import local_path
from trainer.base.errors import UserError
from trainer.base.secrets import REDACTED, has_secret
from trainer.cli.quoting import quote_override
from trainer.config.keys import CONF

_FOLDER_FLAGS = ("--config-path", "-cp", "--config-dir", "-cd")
_HYDRA_FOLDER = re.compile(r"""(\+*hydra\.(?:sweep|run)\.dir=['"]?)(.*)""")
_SETS_A_KEY = re.compile(r"\+?([A-Za-z_][\w.-]*)=")
# With one of these flags, Hydra prints the config and runs nothing.
_PRINTS = re.compile(r"-h|--help|-i|--info(=.*)?|-c(job|hydra|all)?|--cfg(=.*)?")

# The run folder is the one place where a run writes. Hydra's copies and logs would hold secrets.
_QUIET_HYDRA = (
    "hydra.run.dir=.",
    "hydra.output_subdir=null",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "++hydra.callbacks.cohort._target_=trainer.cli.sweeps.LaunchReport",
)
BASIC_LAUNCHER = "hydra._internal.core_plugins.basic_launcher.BasicLauncher"


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separate overrides from flags, since Hydra needs the overrides in one unbroken sequence."""
    overrides: list[str] = []
    flags: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        is_override = not argument.startswith("-") and ("=" in argument or argument.startswith("~"))
        (overrides if is_override and previous not in (*_FOLDER_FLAGS, "-sc") else flags).append(argument)
    return overrides, flags


def only_prints(arguments: Sequence[str]) -> bool:
    return any(map(_PRINTS.fullmatch, split_arguments(arguments)[1]))


def require_config_flags(flags: Sequence[str]) -> None:
    """Refuse any flag but those that choose a config file."""
    allowed = (*_FOLDER_FLAGS, "--config-name", "-cn")
    words = iter(flags)
    for word in words:
        if key_of(word) not in allowed or ("=" not in word and next(words, None) is None):
            raise UserError(
                f"{key_of(word)!r} is not an override. The list takes KEY=VALUE, and --config-name, "
                "--config-dir and --config-path with their values."
            )


def hydra_overrides(overrides: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Quote the values, and turn `key=` and `+key=` into `++key=`, so that Cohort's checks see every key."""
    folders = [CONF, *(Path(flag.partition("=")[2] if flag.startswith("-") else flag) for flag in flags)]

    def forced(override: str) -> str:
        match = _SETS_A_KEY.match(override)
        is_group = match and any((folder / match[1]).is_dir() for folder in folders)
        if not match or is_group or match[1].startswith("hydra."):
            return override
        return f"++{override.removeprefix('+')}"

    return [forced(quote_override(_with_local_folder(override))) for override in overrides]


def for_hydra(arguments: Sequence[str], scratch: str) -> list[str]:
    """Return the command line that Hydra gets. A sweep in this process keeps its records in `scratch`."""
    overrides, flags = split_arguments(arguments)
    for flag in flags:
        # Hydra's refusal would repeat the value.
        if flag.startswith("-") and "=" in flag and has_secret(flag.lstrip("-")):
            raise UserError(f"There is no flag {key_of(flag)}. A key is set without dashes.")
    if only_prints(arguments):
        overrides = list(map(_masked, overrides))
    flags = list(map(_with_full_path, ["", *flags], flags))
    typed_keys = set(map(key_of, overrides))
    settings = [*_QUIET_HYDRA, f"hydra.sweep.dir={_sweep_folder(scratch)}"]
    added = [setting for setting in settings if key_of(setting) not in typed_keys]
    return [*added, *hydra_overrides(overrides, flags), *flags]


def without_launcher(arguments: Sequence[str]) -> list[str]:
    """A sweep's jobs then run in this process, whatever the command line or a config file chooses.

    Hydra still composes the chosen launcher first, and so refuses a key that it does not have.
    """
    kept = [argument for argument in arguments if key_of(argument) != "hydra.sweep.dir"]
    overrides, flags = split_arguments(kept)
    return [*overrides, "hydra.launcher=null", f"++hydra.launcher._target_={BASIC_LAUNCHER}", *flags]


def _masked(override: str) -> str:
    key, equals, _ = override.partition("=")
    return f"{key}='{REDACTED}'" if equals and has_secret(override) else override


def _sweep_folder(scratch: str) -> str:
    """Hydra always records a sweep's command line. Only another launcher needs that folder to last.

    A config file may choose the launcher, so this is an interpolation.
    """
    lasting = str(Path("multirun", f"{time.strftime('%Y-%m-%d/%H-%M-%S')}-{os.getpid()}").resolve())
    OmegaConf.register_new_resolver(
        "sweep_folder", lambda launcher: scratch if launcher == BASIC_LAUNCHER else lasting, replace=True
    )
    return "'${sweep_folder:${hydra.launcher._target_}}'"


def _with_full_path(previous: str, flag: str) -> str:
    """Hydra would look for a relative --config-path inside the installed package."""
    name, equals, value = ("", "", flag) if previous in _FOLDER_FLAGS else flag.partition("=")
    if (name or previous) not in _FOLDER_FLAGS or not value or value.startswith(("pkg://", "file://")):
        return flag
    return f"{name}{equals}{folder.resolve()}" if (folder := local_path(value)).is_dir() else flag


def _with_local_folder(override: str) -> str:
    match = _HYDRA_FOLDER.fullmatch(override)
    return f"{match[1]}{local_path(match[2])}" if match else override
