"""docs/trl.md agrees with TRL's classes and with Cohort's keys. tests/test_installed.py runs its example."""

import ast
import dataclasses
import inspect
import re

import pytest

from tests.cases import ROOT
from trainer.api.calls import load_config
from trainer.base.console import Console
from trainer.config.keys import defaults, shown

PAGE = (ROOT / "docs/trl.md").read_text()


def table(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("| `")]
    assert rows
    return [[cell.strip() for cell in row] for row in rows]


def long_form(key):
    return f"actor_rollout_ref.{key}" if key.startswith(("model.", "actor.", "rollout.")) else key


@pytest.fixture(scope="module")
def trl_defaults():
    from trl import GRPOConfig

    return {field.name: field.default for field in dataclasses.fields(GRPOConfig)}


def test_the_table_has_both_trainers_names_and_defaults(trl_defaults):
    rows = table("`GRPOConfig`")
    assert [(name, default) for name, default, *_ in rows] == [
        (name, shown(trl_defaults[name.strip("`")])) for name, *_ in rows
    ]
    ours = [(long_form(key.strip("`")), default) for _, _, key, default, _ in rows]
    # A default that is made of other keys is left blank.
    actual = {key: "" if "${" in str(value) else shown(value) for key, value in defaults().items()}
    assert ours == [(key, actual[key]) for key, _ in ours]


def test_the_keys_in_the_prose_exist_and_take_their_values():
    keys = re.findall(r"`((?:model|actor|rollout|algorithm|data|trainer)\.[\w.]+)(=[^`]+)?`", PAGE)
    assert [key for key, _ in keys if long_form(key) not in defaults()] == []
    settings = [long_form(key) + value for key, value in keys if value]
    assert len(settings) > 10
    for setting in settings:
        load_config(
            Console(), ["actor_rollout_ref.model.path=m", "actor_rollout_ref.rollout.n=8", setting], {}
        )


def test_trls_side_uses_names_that_trl_has(trl_defaults):
    from trl import GRPOTrainer

    arguments = inspect.signature(GRPOTrainer).parameters
    named = {name for row in table("`GRPOTrainer`'s arguments") for name in re.findall(r"\w+", row[0])}
    calls = ast.walk(ast.parse(re.findall(r"```python\n(.*?)```", PAGE, re.S)[0]))
    used = {
        c.func.id: {k.arg for k in c.keywords} for c in calls if isinstance(getattr(c, "func", 0), ast.Name)
    }
    assert named | used["GRPOTrainer"] <= arguments.keys() and used["GRPOConfig"] <= trl_defaults.keys()
    lacking = PAGE.partition("no equivalent:")[2].partition("the losses")[0]
    assert set() < set(re.findall(r"`(\w+)`", lacking)) <= trl_defaults.keys()
