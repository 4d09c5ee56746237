"""The GPU check's training cases and its wheels, on a CPU. tests/test_benchmarks.py has its other parts."""

import copy
import json
import math
import os
import subprocess
import sys
import time
import zipfile
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from unittest.mock import patch

import psutil
import pytest
from packaging.requirements import Requirement

from benchmarks import gpu_wheels
from benchmarks.gpu.training import launch, observations, watched_run
from benchmarks.gpu.training.cases import CASES, TRAINER_MODULES
from benchmarks.gpu.training.inputs import overrides_for, write_inputs
from benchmarks.gpu.training.verdicts import judge
from benchmarks.gpu.wheels import borrowed_wheels
from benchmarks.gpu_wheels import Target, Unavailable, select_wheels
from benchmarks.support.measuring import ROOT
from workers.rollout.torch_engine.engine import TorchEngine
from workers.runtime.offload import Offloader

OFFLOAD = CASES["offload"]
TARGET = Target("3.12", "x86_64", 28)


@pytest.fixture(scope="module")
def watch(tmp_path_factory):
    """Runs a case in this process, where a fault can be planted."""
    write_inputs(inputs := tmp_path_factory.mktemp("inputs"), tiny=True)

    def run(case):
        folder = tmp_path_factory.mktemp("watched")
        arguments = launch.arguments_for(overrides_for(case, inputs, "cpu", True), folder / "run")
        with patch.dict(os.environ, {observations.VARIABLE: str(folder / "seen.jsonl")}):
            assert watched_run.main(arguments) == 0
        return launch.read_run(folder / "run", folder / "seen.jsonl")

    return run


@pytest.fixture(scope="module")
def sound_run(watch):
    return watch(OFFLOAD)


def broken_rules(case, run, *, on_gpu=False, resumed=None):
    return {line.split(": ")[1].split()[0] for line in judge(case, on_gpu, run, resumed)["failures"]}


def test_a_sound_run_passes_and_names_what_a_cpu_cannot_check(sound_run):
    result = judge(OFFLOAD, False, sound_run, None)
    assert (result["status"], result["failures"]) == ("passed", [])
    assert result["skipped"] == ["the free memory after each sleep: it needs a GPU"]


def test_a_sync_that_resends_the_first_weights_fails(watch, monkeypatch):
    load, first = TorchEngine.load_weights, []

    def load_stale(engine, weights, version):
        first[:] = first or [(name, weight.clone()) for name, weight in weights]
        load(engine, iter(first), version)

    monkeypatch.setattr(TorchEngine, "load_weights", load_stale)
    assert broken_rules(OFFLOAD, watch(OFFLOAD)) == {"gap", "continued_gap"}


def test_sleeping_and_offloading_that_free_nothing_fail(watch, monkeypatch):
    monkeypatch.setattr(TorchEngine, "sleep", TorchEngine.abort)
    monkeypatch.setattr(Offloader, "offload", lambda _: None)
    assert broken_rules(OFFLOAD, watch(OFFLOAD)) == {
        *(f"{part}_bytes_in_rollout" for part in ("weights", "optimizer", "reference")),
        *("engine_bytes_asleep", "reward_model_bytes_asleep"),
    }


@pytest.mark.parametrize(
    ("kind", "name", "value", "rule"),
    [
        ("metrics", "actor/grad_norm", 0.0, "grad_norm"),
        ("metrics", "actor/grad_norm", None, "grad_norm"),
        ("metrics", "actor/kl_loss", 0.0, "later_kl"),
        ("rollout", "gap", math.nan, "gap"),
        ("drift", "distance", 0.01, "drift"),
        ("export", "gap", 0.2, "export_gap"),
        ("reward", "error", 0.5, "reward_error"),
        ("worker", "sharded_share", 1.0, "sharded_share"),
    ],
)
def test_one_wrong_value_breaks_its_rule(sound_run, kind, name, value, rule):
    run = copy.deepcopy(sound_run)
    (run.metrics if kind == "metrics" else run.observations[kind])[-1][name] = value
    assert broken_rules(OFFLOAD, run) == {rule}


def test_a_rollout_that_was_never_cut_fails(sound_run):
    run = copy.deepcopy(sound_run)
    del run.observations["continued"]
    assert broken_rules(OFFLOAD, run) == {"continued", "continued_gap"}


@pytest.mark.parametrize(
    ("after_start", "after_rollout", "rules"),
    [
        (0.03, 0.04, set()),
        (0.51, 0.04, {"share_kept_asleep"}),
        (0.03, 0.4, {"share_kept_asleep"}),
        (0.03, 0.53, {"share_kept_asleep", "share_freed_by_sleep"}),
    ],
)
def test_every_sleep_must_free_the_gpu(sound_run, after_start, after_rollout, rules):
    sleeps = [{"before": 0.01, "after": after_start}, {"before": 0.03, "awake": 0.53, "after": after_rollout}]
    run = replace(sound_run, observations=sound_run.observations | {"sleep": sleeps})
    assert broken_rules(OFFLOAD, run, on_gpu=True) == rules


def test_a_resumed_run_must_repeat_only_the_last_step_and_its_update(sound_run):
    assert broken_rules(OFFLOAD, sound_run, resumed=sound_run) == {"resumed_rollouts"}
    resumed = copy.deepcopy(sound_run)
    del resumed.observations["rollout"][:-1]
    assert not broken_rules(OFFLOAD, sound_run, resumed=resumed)
    (final,) = resumed.observations["final"]
    final["logprobs"] = [value - 0.2 for value in final["logprobs"]]
    assert broken_rules(OFFLOAD, sound_run, resumed=resumed) == {"resumed_gap"}


def test_a_case_is_skipped_only_for_what_it_cannot_do_without():
    reasons = {name: case.reason_to_skip(TRAINER_MODULES, devices=1) for name, case in CASES.items()}
    runnable = [name for name, reason in reasons.items() if not reason]
    assert runnable == ["one_process", "fsdp", "offload", "offload_policy"]
    assert reasons["lora"] == "not installed: peft"
    assert reasons["vllm_two_gpus"] == "not installed: ray, vllm; it needs 2 GPUs, and torch sees 1"


def test_runs_stay_off_the_network_and_off_other_clusters(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    environment = launch.local_environment(tmp_path, "cuda")
    assert "RAY_ADDRESS" not in environment
    assert environment["RAY_USAGE_STATS_ENABLED"] == environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert environment["HOME"] == str(tmp_path) and (tmp_path / "ray_bootstrap_config.yaml").exists()


@pytest.mark.parametrize(("ending", "seconds", "status"), [("sleep 1; exit 3", 60, 3), ("wait", 1, None)])
def test_a_process_in_a_session_of_its_own_is_ended_too(tmp_path, ending, seconds, status):
    command, log = ["sh", "-c", f"setsid sleep 60 & echo $!; {ending}"], tmp_path / "log"
    assert launch.run_and_clean_up(command, os.environ, log, time.monotonic() + seconds) == status
    child = int(log.read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.stack
def test_worker_processes_are_checked_without_ray(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['ray'] = None\n")
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device=cpu", "--tiny", "--parts=training"]
    command += ["--cases", "vllm", "offload_policy", "--output", tmp_path / "out.json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    report = json.loads((tmp_path / "out.json").read_text())
    assert [case["status"] for case in report["training"].values()] == ["skipped", "passed"]
    for name in ("training/vllm", "training/offload_policy: Ray", "speed"):
        assert name in done.stdout and report["skipped"][name] in done.stdout


def write_wheel(folder, name, requires=(), padding=0, tag="py3-none-any"):
    file, info = folder / f"{name}-1.0-{tag}.whl", f"{name}-1.0.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1.0"]
    with zipfile.ZipFile(file, "w") as wheel:
        wheel.writestr(f"{name}.py", "#" * padding)
        wheel.writestr(f"{info}/METADATA", "\n".join(lines + [f"Requires-Dist: {line}" for line in requires]))
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{info}/RECORD", "")
    return file


@pytest.fixture
def select(tmp_path):
    requires = ["needed", "torch", "old; python_version < '3.12'", "docs; extra == 'docs'"]
    wheels = {
        "small": write_wheel(tmp_path, "small", requires),
        "needed": write_wheel(tmp_path, "needed", padding=5000),
        "ray": write_wheel(tmp_path, "ray", ["helper"], padding=5000),
        "helper": write_wheel(tmp_path, "helper"),
    }

    def get(requirement):
        if requirement.name not in wheels:
            raise Unavailable("there is none")
        return wheels[requirement.name]

    return lambda names, room: select_wheels(
        list(map(Requirement, names.split())), {"torch"}, room, TARGET, get
    )


def test_packing_follows_the_targets_requirements_and_puts_essentials_first(select):
    selection = select("ray small torch wandb", room=9000)
    assert list(selection.wheels) == ["small", "needed"] and not selection.lacks_essentials
    assert selection.left_out.keys() == {"torch", "wandb", "ray"}
    assert "are left" in selection.left_out["ray"]
    assert list(select("ray small", room=20000).wheels) == ["small", "needed", "ray", "helper"]


@pytest.mark.parametrize(("names", "room"), [("small", 2000), ("unknown", 9000)])
def test_packing_fails_without_an_essential_package(select, names, room):
    selection = select(names, room)
    assert selection.lacks_essentials and not selection.wheels


def test_torch_is_never_packed(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        gpu_wheels.main(["--output", str(tmp_path), "--installed", "numpy==2.0"])
    assert "must have torch" in capsys.readouterr().err


def test_borrowed_wheels_add_packages_for_a_while_and_report_what_is_unmet(tmp_path):
    write_wheel(tmp_path, "borrowed_example", ["psutil", "pytest>=999", "absent; python_version < '3'"])
    write_wheel(tmp_path, "psutil")
    write_wheel(tmp_path, "foreign_example", tag="cp27-cp27m-win32")
    with borrowed_wheels(tmp_path) as result:
        assert find_spec("borrowed_example") and not find_spec("foreign_example")
    assert not find_spec("borrowed_example")
    assert result["unpacked"] == "borrowed_example"
    foreign, installed = result["left_out"]
    assert "another Python" in foreign and f"has psutil {psutil.__version__}" in installed
    assert result["unmet_requirements"] == [
        f"borrowed_example needs pytest>=999, and this machine has {pytest.__version__}"
    ]


def test_a_wheel_goes_before_the_machines_package_only_if_that_does_not_suit(tmp_path):
    write_wheel(tmp_path, "borrowed_example", ["typing-extensions==1.0", "psutil"])
    write_wheel(tmp_path, "typing_extensions", ["pluggy==1.0"])
    write_wheel(tmp_path, "pluggy")
    write_wheel(tmp_path, "psutil", ["pytest==1.0"])
    write_wheel(tmp_path, "pytest")
    with borrowed_wheels(tmp_path) as result:
        assert metadata.version("typing-extensions") == "1.0"
    assert result["unpacked"] == "borrowed_example, typing_extensions, pluggy"
    assert result["unmet_requirements"] == []
