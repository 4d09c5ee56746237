"""The MLflow and SwanLab trackers, against their real libraries and without a network."""

import json
import math
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from trainer.base.errors import UserError
from trainer.base.secrets import REDACTED
from trainer.monitor import trackers

SECRET = "hunter2-4a9f8e7d6c5b"
TRAINER = SimpleNamespace(project_name="project", experiment_name="first")
CONFIG = {"trainer": {"total_epochs": 1}, "judge": {"api_key": SECRET}}
ROWS = [{"step": 1, "input": "<b>Why?</b>", "output": "Так", "score": 0.5}]


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("MLFLOW_", "SWANLAB_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("SWANLAB_MODE", "offline")
    monkeypatch.setenv("SWANLAB_ROOT", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


def files_with_secret(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def run_id(folder, tracker):
    return json.loads((folder / f"{tracker}_run.json").read_text())["id"]


def mlflow_history(client, run, name):
    return [(point.step, point.value) for point in client.get_metric_history(run, name)]


def swanlab_records(folder):
    """The records of each run in a log folder, oldest first."""
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    runs = []
    for file in sorted(folder.glob("*/*.swanlab"), key=lambda file: file.stat().st_mtime_ns):
        reader = DataStoreReader()
        reader.open(str(file))
        runs.append([Record.FromString(data) for data in iter(reader.scan, None)])
        reader.close()
    return runs


def swanlab_points(records):
    scalars = (record.scalar for record in records if record.HasField("scalar"))
    return {(s.key, s.step): s.value.number for s in scalars if not s.key.startswith("__swanlab__")}


def test_a_run_sends_every_metric_and_its_responses_and_no_secret(train, tmp_path, monkeypatch):
    mlflow, _ = pytest.importorskip("mlflow"), pytest.importorskip("swanlab")
    secret = f"+FN.reward_kwargs.api_key={SECRET}"
    monkeypatch.setattr(sys, "argv", ["main_ppo.py", secret])
    options = "trainer.logger=[mlflow,swanlab]", "trainer.log_val_generations=2", secret
    run = train.validated(*options, folder=tmp_path / "lr=1e-6 n=5%41?")
    (run.folder / "mlflow").rename(copy := tmp_path / "copy")
    client, tracked = mlflow.MlflowClient(f"sqlite:///{copy}/mlflow.db"), run_id(run.folder, "mlflow")
    expected = {(name, line["step"]): line[name] for line in run.metrics for name in line.keys() - {"step"}}
    for (name, step), value in expected.items():
        assert (step, value) in mlflow_history(client, tracked, name.replace("@", "_at_"))
    logged = client.get_run(tracked)
    assert logged.info.status == "FINISHED"
    assert REDACTED in logged.data.params["reward/custom_reward_function/reward_kwargs"]
    shown = json.loads((copy / tracked / "artifacts" / "val_step0.json").read_text())
    assert [row["output"] for row in shown] == [line["output"] for line in run.dump(0, "validation")[:2]]

    (records,) = swanlab_records(run.folder / "swanlog")
    assert swanlab_points(records) == expected
    assert {r.media.key for r in records if r.HasField("media")} == {"val/generations"}
    (config,) = run.folder.glob("swanlog/*/files/config.yaml")
    assert REDACTED in config.read_text()
    assert files_with_secret(run.folder) == files_with_secret(copy) == []


def test_mlflow_continues_a_resumed_run_and_survives_a_failure(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    # A store that needs no migrations, which take seconds.
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    client, warnings = mlflow.MlflowClient(), []

    def job(*steps, config=CONFIG, continues=False, error=None):
        with (
            suppress(KeyError),
            trackers.mlflow(TRAINER, config, tmp_path, continues, warnings.append) as log,
        ):
            for step, metrics in steps or [(9, {"loss": 0.0})]:
                log(step, metrics, {})
            if error:
                raise error
        return client.get_run(run_id(tmp_path, "mlflow"))

    odd = {"val//a+b/../mean@4": 1.0, "/" + "x" * 300: 2.0, "nan": math.nan}
    first = job((1, {"loss": 1.0} | odd), (2, {"loss": 2.0}), (1, {"loss": 9.0}), error=KeyError())
    assert (first.info.status, first.info.run_name) == ("FAILED", "first")
    assert client.get_experiment(first.info.experiment_id).name == "project"
    assert first.data.metrics.keys() == {"loss", "val/a_b/_./mean_at_4", "x" * 250, "nan"}
    assert not warnings

    longer = CONFIG | {"trainer": {"total_epochs": 2}}
    resumed = job((3, {"loss": "no number"}), (4, {"loss": 4.0}), config=longer, continues=True)
    assert (resumed.info.run_id, resumed.info.status) == (first.info.run_id, "FINISHED")
    assert mlflow_history(client, first.info.run_id, "loss") == [(1, 1), (2, 2), (4, 4)]
    assert [part["trainer/total_epochs"] for part in (resumed.data.params, resumed.data.tags)] == ["1", "2"]
    assert len(warnings) == 1 and "MLflow has missed" in warnings[0]

    assert job().info.run_id != first.info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", first.info.run_id)
    assert job().info.run_id == first.info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    with pytest.raises(UserError, match=r"MLflow did not start(.|\n)*MLFLOW_RUN_ID"):
        job()
    assert files_with_secret(tmp_path) == []


def test_a_server_that_never_answers_mlflow_does_not_hold_the_process(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setattr(trackers, "_MLFLOW_CLOSING_SECONDS", 0)
    threads, warnings, called, answered = [], [], threading.Event(), threading.Event()

    def hang(*_):
        threads.append(threading.current_thread())
        called.set()
        answered.wait(60)

    with trackers.mlflow(TRAINER, CONFIG, tmp_path, False, warnings.append) as log:
        monkeypatch.setattr(mlflow.MlflowClient, "log_batch", hang)
        log(1, {"loss": 1.0}, {})
        assert called.wait(60)
    answered.set()
    (thread,) = threads
    assert thread.daemon and "last steps in time" in warnings[0]
    thread.join()


def test_swanlab_names_the_key_of_a_project_that_it_refuses(tmp_path):
    pytest.importorskip("swanlab")
    trainer = SimpleNamespace(project_name="my project", experiment_name="first")
    with pytest.raises(UserError, match=r"my project(.|\n)*trainer\.project_name"):
        trackers.swanlab(trainer, CONFIG, tmp_path, False).__enter__()


def test_swanlab_continues_a_resumed_run_and_leaves_interrupts_alone(tmp_path, monkeypatch):
    pytest.importorskip("swanlab")
    monkeypatch.setenv("SWANLAB_LOG_DIR", str(tmp_path / "logs"))
    handler = signal.getsignal(signal.SIGINT)
    for step, continues in enumerate((False, True, False)):
        with trackers.swanlab(TRAINER, CONFIG, tmp_path, continues) as log:
            assert signal.getsignal(signal.SIGINT) is handler
            log(step, {"val/a\tb/mean@4": 0.5}, {"val/generations": ROWS})
    runs = swanlab_records(tmp_path / "logs")
    first, resumed, fresh = (records[0].start.id for records in runs)
    assert first == resumed != fresh == run_id(tmp_path, "swanlab")
    assert swanlab_points(runs[1]) == {("val/a_b/mean@4", 1): 0.5}
    table = json.loads(next(tmp_path.glob("logs/*/media/*/*.json")).read_text())
    assert table["rowData"] == ROWS


def test_swanlab_without_a_key_is_refused_before_it_connects(tmp_path, monkeypatch):
    pytest.importorskip("swanlab")
    monkeypatch.setenv("SWANLAB_MODE", "cloud")
    # Should it try to connect after all, it reaches only a port of this test's, which does not listen.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("SWANLAB_API_HOST", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(UserError, match=r"no API key(.|\n)*SWANLAB_MODE=offline"):
            trackers.swanlab(TRAINER, CONFIG, tmp_path, False).__enter__()


@pytest.mark.parametrize("name", ["mlflow", "swanlab"])
def test_a_missing_library_is_refused_before_weights_load(train, no_weights, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    assert f"pip install 'cohort-rl[{name}]'" in train.refused(f"trainer.logger={name}")


@pytest.mark.parametrize("name", ["trackio", "clearml", "vemlp_wandb", "rl_insight"])
def test_verls_other_loggers_are_refused_with_the_choices(train, no_weights, name):
    message = train.refused(f"trainer.logger=[console,{name}]")
    assert all(word in message for word in ("trainer.logger", name, "mlflow", "swanlab"))
