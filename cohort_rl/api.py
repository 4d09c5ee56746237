"""The functions of the Python API. Each does its work in a driver process: see `cohort_rl/driver.py`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cohort_rl import driver
from cohort_rl.config import Config, Settings, overrides_of

Reward = Callable[..., Any] | Sequence[Callable[..., Any]]
Factory = Callable[[], Any]


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns."""

    # One entry for each step, with its number under "step". A resumed run has its earlier steps too.
    metrics: list[dict[str, Any]] = field(repr=False)
    # The validation before the first step. Empty if there was none.
    initial_metrics: dict[str, Any] = field(repr=False)
    # A folder that transformers loads. None if the run was asked for no final model.
    model_path: Path | None
    folder: Path


@dataclass(frozen=True)
class EvalResult:
    """What `evaluate` returns."""

    metrics: dict[str, Any]
    folder: Path


def load_config(settings: Settings) -> Config:
    """Compose and validate settings, without loading a model or data.

    `settings` is a mapping of dotted keys, or a list of overrides as on the command line. The data keys may
    be left out. Warnings about keys are printed, and a key that cannot be used raises ConfigError.
    """
    overrides = overrides_of(settings)
    return Config(driver.call("load_config", **overrides._asdict()), overrides)


def train(
    settings: Settings,
    *,
    train_data: Any = None,
    val_data: Any = None,
    reward: Reward | None = None,
    reward_weights: Sequence[float] | None = None,
    agent: Callable[..., Any] | None = None,
    tools: Sequence[Callable[..., Any]] | None = None,
    environment_factory: Factory | Mapping[str, Factory] | None = None,
) -> TrainResult:
    """Train a model, and return its metrics and its folder.

    `settings` is as for `load_config`, or its result. Data is a list of rows, a DataFrame, a
    `datasets.Dataset`, a path or a list of paths. `reward` is a callable in TRL's form or verl's, or a list
    of them, whose scores are added with `reward_weights`. `agent` is a function that calls the policy's
    endpoint, and `tools` and `environment_factory` are TRL's. Each argument takes the place of its keys.

    A call without `trainer.experiment_name` or `trainer.default_local_dir` starts a new run. With one, it
    resumes that run. Raises `cohort_rl.Error`, or KeyboardInterrupt once the run has saved and stopped.
    """
    data = {"train_data": train_data, "val_data": val_data}
    agents = agent, tools, environment_factory
    return TrainResult(**_call("train", settings, data, reward, reward_weights, agents))


def evaluate(
    settings: Settings,
    *,
    val_data: Any = None,
    reward: Reward | None = None,
    reward_weights: Sequence[float] | None = None,
    agent: Callable[..., Any] | None = None,
    tools: Sequence[Callable[..., Any]] | None = None,
    environment_factory: Factory | Mapping[str, Factory] | None = None,
) -> EvalResult:
    """Score the model, checkpoint or endpoint that `settings` names. The arguments are those of `train`."""
    agents = agent, tools, environment_factory
    return EvalResult(**_call("evaluate", settings, {"val_data": val_data}, reward, reward_weights, agents))


def _call(
    name: str,
    settings: Settings,
    data: dict[str, Any],
    reward: Reward | None,
    weights: Sequence[float] | None,
    agents: tuple[Any, Any, Any],
) -> dict[str, Any]:
    # The `cohort` command imports this module too, and should not wait for cloudpickle.
    from cohort_rl.pickling import pickled_agents, pickled_data, pickled_rewards

    return driver.call(
        name,
        **overrides_of(settings)._asdict(),
        data={label: pickled_data(rows, label) for label, rows in data.items() if rows is not None},
        rewards=pickled_rewards(reward, weights),
        agents=pickled_agents(*agents),
    )
