"""Evaluations with the keys of a `Runner`'s runs. Only `command` goes through the command line."""

import re
from contextlib import ExitStack
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from reward.errors import RewardError
from tests.runs import Run
from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.cli.command import Job
from trainer.cli.command_line import key_of
from trainer.main_eval import _evaluate, main
from workers.errors import WorkerError


class Evaluator:
    def __init__(self, train, capsys, *overrides):
        self._train, self._capsys = train, capsys
        self._base = [f"data.val_files={train.val_file}", *overrides]

    def arguments(self, *overrides):
        return self._train.arguments(*self._base, *overrides)

    def command(self, *arguments):
        self._capsys.readouterr()
        return self._result(main(arguments))

    def __call__(self, *overrides):
        self._capsys.readouterr()
        arguments = self.arguments(*overrides)
        composed, typed_keys = OmegaConf.from_dotlist(arguments), list(map(key_of, arguments))
        _evaluate(Job(composed, typed_keys, None, set(), Console(), ExitStack()))
        return self._result(0)

    def refused(self, *overrides):
        with pytest.raises((UserError, RewardError, WorkerError)) as refusal:
            self(*overrides)
        return str(refusal.value)

    def _result(self, status):
        out, err = self._capsys.readouterr()
        named = re.search(r"^Metrics: (.*)", out, re.M)
        return Run(status, out, err, named and Path(named[1]).parent.resolve())
