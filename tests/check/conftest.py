import re
from dataclasses import dataclass

import pytest

from trainer.check import main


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
