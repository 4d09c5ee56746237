"""Evaluations through the command line, with the keys of a `Runner`'s runs."""

import re
from pathlib import Path

from tests.runs import Run
from trainer.main_eval import main


class Evaluator:
    def __init__(self, train, capsys, *overrides):
        self._train, self._capsys = train, capsys
        self._base = [f"data.val_files={train.val_file}", *overrides]

    def command(self, *arguments):
        self._capsys.readouterr()
        status = main(arguments)
        out, err = self._capsys.readouterr()
        named = re.search(r"^Metrics: (.*)", out, re.M)
        return Run(status, out, err, named and Path(named[1]).parent.resolve())

    def attempt(self, *overrides):
        return self.command(*self._train.arguments(*self._base, *overrides))

    def __call__(self, *overrides):
        result = self.attempt(*overrides)
        assert result.status == 0, result.err
        return result

    def refused(self, *overrides):
        result = self.attempt(*overrides)
        assert (result.status, result.folder) == (1, None)
        assert "Traceback" not in result.err, result.err
        return result.err.partition("Error: ")[2]
