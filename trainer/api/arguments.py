"""Turn the data, the reward functions and the agents that a caller passed into keys."""

import pickle
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypedDict

from omegaconf import DictConfig, OmegaConf

from data_prep.errors import DataError
from data_prep.sources.memory import as_source
from reward.errors import describe
from reward.functions import pickled
from trainer.config.keys import ROLLOUT

_FILES = {"train_data": "data.train_files", "val_data": "data.val_files"}


class Function(TypedDict):
    name: str
    weight: float | None  # None for a run's single source
    pickled: bytes
    digest: str  # the same for the same function, so that a run can be resumed with it and with no other


def set_data(composed: DictConfig, data: Mapping[str, bytes], stack: ExitStack) -> None:
    """`data` has the pickled arguments by their names. The keys hold until `stack` closes."""
    for label, content in data.items():
        try:
            rows = pickle.loads(content)
        except Exception as error:
            raise DataError(f"{label} cannot be loaded in the run's process: {describe(error)}.") from error
        _set(composed, _FILES[label], stack.enter_context(as_source(rows, label)))


def set_rewards(composed: DictConfig, functions: Sequence[Function]) -> None:
    manager = OmegaConf.select(composed, "reward.reward_manager.name")
    for function in functions:
        section = "reward"
        if function["weight"] is not None:
            section = f"reward.sources.{function['name']}"
            # A source's own keys are more specific than the list and the run's manager.
            for key, value in {"weight": function["weight"], "reward_manager.name": manager}.items():
                if OmegaConf.select(composed, f"{section}.{key}") is None and value not in (1, "naive"):
                    _set(composed, f"{section}.{key}", value)
        path = pickled.register(function["pickled"], function["digest"])
        _set(composed, f"{section}.custom_reward_function", {"path": path, "name": function["name"]})


def set_agents(composed: DictConfig, agents: Mapping[str, Mapping[str, Any]]) -> None:
    for section, agent in agents.items():
        _set(composed, f"{ROLLOUT}.agent.{section}.path", pickled.register(agent["pickled"], agent["digest"]))


def _set(composed: DictConfig, key: str, value: Any) -> None:
    OmegaConf.update(composed, key, value, force_add=True)
