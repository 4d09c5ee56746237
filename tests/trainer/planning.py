"""Single steps of a run's start-up, for tests that need no reward process, weights or run folder."""

from contextlib import ExitStack

import pytest
from omegaconf import OmegaConf

from data_prep.errors import DataError
from trainer.base.errors import UserError
from trainer.config.keys import defaults, nest
from trainer.config.load import load
from trainer.data.diagnostics import Diagnostics
from trainer.setup.plan import Planner


def config_of(train, *overrides):
    """The config of the run that `train` would make."""
    given = OmegaConf.from_dotlist([text.lstrip("+") for text in train.arguments(*overrides)])
    return load(OmegaConf.merge(nest(dict(defaults())), given)).config


def planner_of(train, *overrides):
    """Reading a step takes only the steps that it needs."""
    return Planner(config_of(train, *overrides), ExitStack(), Diagnostics())


def refused_by(step, train, *overrides):
    """The message with which the config, that step or one that it needs refuses the run."""
    with pytest.raises((UserError, DataError)) as refusal:
        getattr(planner_of(train, *overrides), step)
    assert 0 < len(str(refusal.value)) < 900
    return str(refusal.value)
