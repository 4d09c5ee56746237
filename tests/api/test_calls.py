"""Whole calls of the Python API. Each sentence of docs/python.md is here or in test_arguments.py."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import datasets
import pandas as pd
import psutil
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra
from transformers import AutoModelForCausalLM, AutoTokenizer

import cohort_rl
from cohort_rl.progress import Progress
from tests.cases import ROOT
from tests.forked import RAY_WORKER, forking
from tests.local_ray import ray_environment
from tests.obvious import flat
from tests.reward_server import reply
from tests.runs import write_rows
from tests.tiny import save_tiny_model
from tests.trainer.test_evaluation_endpoint import ChatServer

ROWS = [{"prompt": f"Question {number}", "number": number} for number in range(6)]


def length(completions):
    return [sum(text.encode()) / 1000 for text in completions]


def process_state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    generators = random.getstate(), torch.get_rng_state().tolist()
    places = dict(os.environ), Path.cwd(), list(sys.path), list(sys.argv)
    return handlers, generators, places, GlobalHydra().is_initialized(), threading.active_count()


def test_two_calls_are_two_runs_and_leave_the_process_as_it_was(settings, capsys):
    before = process_state()
    first = cohort_rl.train(settings, train_data=ROWS, val_data=pd.DataFrame(ROWS[:2]), reward=length)
    assert process_state() == before
    assert [step["step"] for step in first.metrics] == [1, 2]
    assert first.initial_metrics["val-core/unknown/reward/mean@1"] > 0
    assert "step:2" in capsys.readouterr().out

    with ThreadPoolExecutor(1) as thread:
        rows = datasets.Dataset.from_list(ROWS)
        second = thread.submit(cohort_rl.train, settings, train_data=rows, reward=length).result()
    assert second.folder != first.folder and second.initial_metrics == {}
    assert [s["critic/score/mean"] for s in second.metrics] == [s["critic/score/mean"] for s in first.metrics]
    paths = settings["actor_rollout_ref.model.path"], first.model_path, second.model_path
    start, one, other = (flat(AutoModelForCausalLM.from_pretrained(path).parameters()) for path in paths)
    assert torch.equal(one, other) and not torch.equal(one, start)
    assert AutoTokenizer.from_pretrained(first.model_path).chat_template


def test_an_interrupt_saves_and_the_named_run_resumes_only_with_its_own_reward(settings, capsys, monkeypatch):
    def scaled(factor):
        return [
            lambda completions: [factor * len(text) for text in completions],
            lambda number, completions: number,
        ]

    def interrupt_once(_self, step, _steps):
        if step == 1:
            raise KeyboardInterrupt

    settings["trainer.total_training_steps"] = 12
    arguments = {"train_data": Path(write_rows("rows.jsonl", ROWS)), "reward_weights": [2, 0.5]}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Progress, "show", interrupt_once)
        cohort_rl.train(settings, reward=scaled(1), **arguments)
    settings["trainer.experiment_name"] = re.search(r"experiment_name=(\S+)", capsys.readouterr().out)[1]

    with pytest.raises(cohort_rl.ConfigError, match="other rows, reward or estimator"):
        cohort_rl.train(settings, reward=scaled(2), **arguments)
    result = cohort_rl.train(settings, reward=scaled(1), **arguments)
    assert "Resuming after step" in capsys.readouterr().out
    assert [step["step"] for step in result.metrics] == list(range(1, 13))
    for step in result.metrics:
        total = 2 * step["reward/lambda/score/mean"] + 0.5 * step["reward/lambda_2/score/mean"]
        assert step["critic/score/mean"] == pytest.approx(total)


def test_a_checkpoints_validation_is_no_step(settings):
    settings |= {"trainer.default_local_dir": "run", "data.val_fraction": 0.34, "trainer.test_freq": 2}
    trained = cohort_rl.train(settings | {"trainer.save_freq": 2}, train_data=ROWS, reward=length)
    again = cohort_rl.train(settings | {"trainer.val_only": True}, train_data=ROWS, reward=length)
    name = "val-core/unknown/reward/mean@1"
    assert again.metrics == [] and again.initial_metrics["step"] == 2
    assert again.initial_metrics[name] == trained.metrics[-1][name]


def test_an_evaluation_that_fails_on_the_way_is_no_fault_of_the_settings():
    with ChatServer("openai") as server, pytest.raises(cohort_rl.RunError, match="gave no response"):
        server.faults.append(reply(500))
        settings = {"eval.endpoint.url": server.address, "eval.endpoint.max_retries": 0}
        cohort_rl.evaluate(settings, val_data=ROWS[:1], reward=length)


def test_a_closure_keeps_its_time_limit(settings):
    seconds = 600
    with pytest.raises(cohort_rl.RewardError, match=r"function lambda failed .* reward\.timeout=0\.2"):
        cohort_rl.evaluate(
            {**settings, "reward.timeout": 0.2},
            val_data=ROWS[:1],
            reward=lambda completions: time.sleep(seconds),
        )


def test_a_config_loads_without_its_model_or_data(capsys):
    overrides = ["actor_rollout_ref.model.path=no/model", "trainer.test_freq=5", "critic.optim.lr=1"]
    config = cohort_rl.load_config([*overrides, "algorithm.adv_estimator=grpo"])
    assert config["trainer.test_freq"] == config.trainer.test_freq == 5
    assert config.data.train_files == config.data.val_files == []
    assert "No effect" in capsys.readouterr().err and list(Path().iterdir()) == []


def test_the_pages_example_runs(capsys):
    save_tiny_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    exec(example, names := {"__name__": "__main__"})
    assert len(names["result"].metrics) == 3
    assert names["scores"].metrics["eval/unknown/reward/mean@1/prompts"] == 8
    assert (names["scores"].folder / "samples/0.jsonl").exists()


SCRIPT = """
import json, sys
import conf, reward, trainer, workers
import cohort_rl

print("The script starts.")
reward.SCALE = 2
rows = [{"prompt": f"Question {number}"} for number in range(4)]
functions = [reward.changed, reward.with_a_lock]
result = cohort_rl.train(json.loads(sys.argv[1]), train_data=rows, reward=functions)
print(*(result.metrics[-1][f"reward/{name}/score/mean"] for name in ("changed", "with_a_lock")))
import data_prep
print(data_prep.VALUE, trainer.VALUE, "torch" in sys.modules)
"""
REWARD = """
import threading
import conf, trainer
SCALE, LOCK = 1, threading.Lock()

def changed(completions):
    import workers
    return [SCALE * (trainer.VALUE + workers.VALUE)] * len(completions)

def with_a_lock(solution_str, **_):
    with LOCK:
        return conf.VALUE + trainer.VALUE
"""


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.stack)])
def test_a_script_without_a_main_guard_trains_beside_its_own_modules(settings, workers, tmp_path):
    for name, value in {"conf": 1, "trainer": 10, "workers": 100, "data_prep": 1000}.items():
        Path(f"{name}.py").write_text(f"VALUE = {value}\n")
    Path("reward.py").write_text(REWARD)
    Path("script.py").write_text(SCRIPT)
    settings |= {"trainer.n_gpus_per_node": workers, "trainer.total_training_steps": 1}
    environment = forking(os.environ | ray_environment(tmp_path / "home"), "driver_main.py", RAY_WORKER)
    command = [sys.executable, "script.py", json.dumps(settings, default=str)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("The script starts.") == 1
    assert run.stdout.splitlines()[-2:] == ["220.0 11.0", "1000 10 False"]


def test_a_run_saves_and_stops_when_its_caller_is_killed(settings):
    settings |= {"trainer.total_training_steps": 10_000, "trainer.default_local_dir": "run"}
    data = f"train_data={ROWS}, reward=lambda **_: [0, 1, 2]"
    call = f"cohort_rl.train({json.dumps(settings, default=str)}, {data})"
    with subprocess.Popen(
        [sys.executable, "-c", f"import cohort_rl; {call}"], stdout=subprocess.PIPE
    ) as caller:
        assert any(line.startswith(b"step:1 ") for line in caller.stdout)
        (driver,) = psutil.Process(caller.pid).children()
        caller.kill()
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while driver.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.1)
    assert list(Path("run").glob("global_step_*/checkpoint.json"))
