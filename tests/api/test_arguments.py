"""How the Python API reads its arguments, and reports errors and progress, without a run."""

import functools
import io
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import cohort_rl
from cohort_rl.config import Config, overrides_of
from cohort_rl.pickling import pickled_data, pickled_rewards
from cohort_rl.progress import Progress
from data_prep.errors import DataError
from reward.errors import RewardError
from reward.functions import pickled
from trainer.api import calls
from trainer.api.arguments import set_rewards
from trainer.api.serving import _public
from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.cli.command import compose_job
from trainer.cli.preemption import Preempted
from trainer.config.load import load
from workers.errors import WorkerLost

MODEL = "actor_rollout_ref.model.path"


def config_of(settings):
    overrides = overrides_of(settings)
    return Config(calls.load_config(Console(), *overrides), overrides)


def test_a_mapping_and_a_list_give_the_same_config():
    text = "Say 'no', [or] a=b"
    mapping = {MODEL: Path("my model"), "trainer": {"seed": np.int64(3)}, "+data.system_prompt": text}
    mapping |= {"critic.optim.betas": (0.5, 0.9), "data.apply_chat_template_kwargs.enable_thinking": False}
    overrides = [f"{MODEL}=my model", "trainer.seed=3", f'data.system_prompt="{text}"']
    overrides += ["critic.optim.betas=[0.5,0.9]", "+data.apply_chat_template_kwargs.enable_thinking=false"]
    config = config_of(mapping)
    assert config == config_of(overrides) == config_of(dict(config))
    assert config.data.system_prompt == text and config.data.apply_chat_template_kwargs == {
        "enable_thinking": False
    }


@pytest.mark.parametrize(
    "settings",
    [{"actor_rollout_ref.actor.kl_loss_coef": 0.001}, {"+actor_rollout_ref.actor": {"kl_loss_coef": 0.001}}],
)
def test_a_key_without_effect_is_named_even_at_its_default(settings, capsys):
    config_of({MODEL: "m"} | settings)
    assert "use_kl_loss is off: actor_rollout_ref.actor.kl_loss_coef" in capsys.readouterr().err


def test_a_config_that_only_validates_held_out_rows_needs_no_data():
    config = config_of({MODEL: "m", "trainer.val_only": True, "data.val_fraction": 0.1})
    assert config.data.train_files == [] and not config.data.val_files


def test_a_config_is_read_only_shows_no_secret_and_stands_for_its_settings():
    settings = {MODEL: "m", "eval.endpoint.extra_body.api_key": "hunter2hunter2"}
    config = pickle.loads(pickle.dumps(config_of(settings)))
    config.trainer.logger.append("wandb")
    with pytest.raises(AttributeError, match="read-only"):
        config.trainer.seed = 2
    assert config.trainer.logger == ["console"] and not hasattr(config.trainer, "sed")
    assert "hunter2" not in repr(config) and overrides_of(config).values == settings


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("trainer.seed=1", "a list of overrides"),
        ({MODEL: object()}, f"{MODEL} is a object"),
        ([f"{MODEL}=m", "-m", "trainer.seed=1,2"], "'-m' is not an override"),
        ([f"{MODEL}=m", "--config-name"], "'--config-name' is not an override"),
        ([f"{MODEL}=m", "trainer.seed=1,2"], "Ambiguous"),
        (["--config-name", "absent"], "absent"),
        (["--config-name", "quickstart", "trainer.sed=1"], r"Did you mean trainer\.seed"),
        ({MODEL: "m", "trainer.seed": "${"}, "trainer.seed"),
        ({MODEL: "m", "trainer.seed": "${absent}"}, "trainer.seed"),
        ({MODEL: "m", "trainer.test_freq": "often"}, "trainer.test_freq"),
        ({MODEL: "m", "trainer.seed.x": 1}, "trainer.seed.x"),
        ({}, f"{MODEL} must be set"),
    ],
)
def test_bad_settings_are_refused(settings, words, monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    with pytest.raises((cohort_rl.ConfigError, UserError), match=words):
        config_of(settings)


class Judge:
    def __call__(self, completions):
        return completions


def test_functions_become_sources_under_their_names_beside_those_of_the_settings():
    def sized(completions, size): ...

    values = {MODEL: "m", "data.train_files": "rows", "reward.sources.maths.rule": "gsm8k"}
    values |= {"reward.sources.Judge.data_sources": ["chat"], "reward.reward_manager.name": "batch"}
    job = compose_job([], values, Console())
    functions = [Judge(), functools.partial(sized, size=1), functools.partial(sized, size=2)]
    set_rewards(job.composed, pickled_rewards(functions, np.array([1, 0, -2.5])))
    sources = load(job.composed).config.reward.sources
    assert {name: source.weight for name, source in sources.items()} == {
        "maths": 1,
        "Judge": 1,
        "sized": 0,
        "sized_2": -2.5,
    }
    assert sources["Judge"].data_sources == ["chat"] and sources["sized"].is_batched
    assert sources["sized"].custom_reward_function.path != sources["sized_2"].custom_reward_function.path


@pytest.mark.parametrize(
    ("reward", "weights"),
    [("a/model", None), ([], None), ([len, 1], None), ([len], [1, 2]), (None, [1]), (len, 2)],
)
def test_bad_rewards_are_refused(reward, weights):
    with pytest.raises(cohort_rl.ConfigError, match=r"reward(_weights)? must"):
        pickled_rewards(reward, weights)


def test_what_cannot_be_sent_is_refused():
    lock = threading.Lock()
    with pytest.raises(cohort_rl.RewardError, match=r"lambda .* cannot pickle '_thread\.lock'"):
        pickled_rewards(lambda completions: lock, None)
    with pytest.raises(cohort_rl.DataError, match="val_data cannot be sent"):
        pickled_data([{"prompt": lock}], "val_data")
    assert pickle.loads(pickled_data(iter([{"prompt": "a"}]), "val_data")) == [{"prompt": "a"}]
    with pytest.raises(RewardError, match="a run does not store"):
        pickled.find("memory:0123", "reward")


NOTEBOOK = """
import dataclasses, enum, functools, re, sys, threading
from cohort_rl.pickling import pickled_rewards

WORDS, PATTERN, BONUS = {"one", "two", "three", "four"}, re.compile("a+"), int(sys.argv[1])
Kind = enum.Enum("Kind", "GOOD BAD")

@functools.cache
def client():
    return threading.Lock()

@dataclasses.dataclass
class Scorer:
    kind: Kind
    def __call__(self, completions):
        with client():
            known = [text in WORDS or text in {"x", "y", "z"} for text in completions]
            return [BONUS + k + len(PATTERN.findall(text)) for k, text in zip(known, completions)]

client()
(function,) = pickled_rewards(Scorer(Kind.GOOD), None)
sys.stdout.buffer.write(function["digest"].encode() + function["pickled"])
"""


def test_a_function_has_one_digest_in_every_process_until_it_changes():
    def run(bonus, seed, text=NOTEBOOK):
        Path(f"cell{seed}.py").write_text("\n" * seed + text)
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        output = subprocess.check_output([sys.executable, f"cell{seed}.py", str(bonus)], env=environment)
        return output[:16], output[16:]

    digest, function = run(5, 1)
    assert pickle.loads(function)(["one", "a a"]) == [6, 7]
    assert run(5, 2)[0] == digest
    assert digest not in (run(6, 1)[0], run(5, 1, NOTEBOOK.replace("BONUS + ", "BONUS - "))[0])


def test_a_call_without_a_name_is_refused_in_a_requeued_job(monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with pytest.raises(UserError, match=r"Set trainer\.experiment_name"):
        calls.train(Console(), arguments=[], values={MODEL: "m"}, data={}, rewards=[], agents={})


@pytest.mark.parametrize(
    ("error", "has_started", "kind"),
    [
        (UserError("a key"), False, cohort_rl.ConfigError),
        (UserError("no memory"), True, cohort_rl.RunError),
        (DataError("a row"), False, cohort_rl.DataError),
        (Preempted("a signal"), False, cohort_rl.RunError),
        (WorkerLost("a worker"), False, cohort_rl.RunError),
        (KeyError("a fault"), False, cohort_rl.RunError),
    ],
)
def test_errors_have_public_types(error, has_started, kind):
    name, message = _public(error, has_started)
    assert getattr(cohort_rl, name) is kind and issubclass(kind, cohort_rl.Error) and error.args[0] in message


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_gets_a_bar_and_a_file_does_not(is_terminal, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)
    progress = Progress()
    progress.show(0, 4)
    progress.show(1, 4)
    progress.write("A warning\n", "stderr")
    progress.close()
    assert ("step 1/4" in stream.getvalue().partition("A warning\n")[2]) == is_terminal
