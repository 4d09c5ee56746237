"""Compose a command line that only sets keys, without the full Hydra run, which takes ten times as long."""

import pickle
from collections.abc import Sequence
from functools import cache

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.cli.command_line import hydra_overrides, split_arguments
from trainer.config.keys import default_tree


@cache
def _pickled_defaults() -> bytes:
    """Unpickling is several times faster than a deep copy."""
    return pickle.dumps(default_tree())


def compose_directly(arguments: Sequence[str]) -> DictConfig | None:
    """Return the config that Hydra would compose, or None if the command line needs Hydra itself.

    Flags, sweeps, config groups, deletions and `hydra.*` keys need it. So does a
    malformed line, which Hydra explains.
    """
    overrides, flags = split_arguments(arguments)
    # First, since a flag may be a mistyped key with a secret, which only the full run refuses safely.
    if flags:
        return None
    overrides = hydra_overrides(overrides, flags)
    if any("hydra" in override or not override.startswith("++") for override in overrides):
        return None
    setup_globals()  # Registers resolvers such as ${now:...}.
    config = pickle.loads(_pickled_defaults())
    try:
        for override in OverridesParser.create().parse_overrides(overrides):
            if override.is_sweep_override() or override.package is not None:
                return None
            OmegaConf.update(config, override.key_or_group, override.value(), force_add=True)
    except (HydraException, OmegaConfBaseException):
        return None
    return config
