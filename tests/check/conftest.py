import re
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from tests.check.outlines import outline_folder
from tests.trainer.planning import config_of
from trainer.base.console import Console
from trainer.check import main
from trainer.check.findings import Findings
from trainer.setup.memory.workload import Workloads
from trainer.setup.plan import Planner


@dataclass
class Checked:
    status: int
    out: str
    err: str

    @property
    def problems(self):
        text = f"\n{self.err}".partition("\nError: ")[2].strip()
        return text.split("\n- ")[1:] if re.match(r"\d+ problems:", text) else [text] * bool(text)

    def section(self, title):
        return self.out.partition(f"\n{title}")[2].partition("\n\n")[0]


@pytest.fixture
def check(train, capsys):
    """Checks the run that `train` would make in the folder `run`."""

    def checked(*overrides):
        capsys.readouterr()
        status = main(train.arguments(f"trainer.default_local_dir={train.folder / 'run'}", *overrides))
        result = Checked(status, *capsys.readouterr())
        assert "Traceback" not in result.out + result.err, result.err
        assert result.status == bool(result.problems)
        return result

    return checked


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    return outline_folder(tmp_path_factory.mktemp("large"))


@pytest.fixture(scope="session")
def workloads():
    return Workloads()


@pytest.fixture(autouse=True)
def _each_model_is_traced_once(workloads, monkeypatch):
    monkeypatch.setattr("trainer.setup.plan.Workloads", lambda: workloads)


@pytest.fixture
def planned(train):
    def planner(*overrides):
        config = config_of(train, *overrides)
        return Planner(config, ExitStack(), Findings(Console()), row_limit=100, runs_here=False)

    return planner
