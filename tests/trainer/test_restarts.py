"""What a run does when its workers are lost. The loss is raised here; tests/stack/test_healing.py kills."""

import os
import re
import signal
import time
from unittest.mock import Mock

import pytest

from tests.runs import assert_same_run, read_lines
from tests.trainer.test_endings import fail_on_call
from trainer.run.restarts import RestartLimit
from workers.errors import WorkerError, WorkerLost
from workers.placement.colocated import ColocatedEngine
from workers.placement.worker import ModelWorker

# The second key has no effect, which is a warning from before the first step.
OPTIONS = (
    "trainer.total_training_steps=4",
    "A.kl_loss_coef=0.5",
    "trainer.test_freq=2",
    "trainer.save_freq=2",
)
OPTIONS += ("R.partial_rollout=true", "R.oversample_ratio=0.5", "R.max_staleness=2")


def lose_on_call(monkeypatch, owner, name, number):
    """As on Ray, a lost worker cannot save."""

    def abandon_step(_):
        raise WorkerLost("Gone.")

    fail_on_call(monkeypatch, owner, name, number, WorkerLost("Worker 0 died."))
    monkeypatch.setattr(ModelWorker, "abandon_step", abandon_step)


def test_a_run_that_loses_its_workers_at_every_stage_ends_as_an_unbroken_one(train, shared_run, monkeypatch):
    unbroken, sent = shared_run(*OPTIONS, validated=True), []
    wandb = pytest.importorskip("wandb")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    tracker = Mock(id="run", log=lambda row, **_: sent.extend((row["training/global_step"], n) for n in row))
    monkeypatch.setattr(wandb, "init", Mock(return_value=tracker))
    # At the start, in the first validation, in the save of step 2, in step 4 and in the export.
    lose_on_call(monkeypatch, ModelWorker, "fingerprints", 1)
    lose_on_call(monkeypatch, ColocatedEngine, "submit", 1)
    lose_on_call(monkeypatch, ModelWorker, "save", 1)
    lose_on_call(monkeypatch, ModelWorker, "update", 6)
    lose_on_call(monkeypatch, ModelWorker, "export", 1)
    # A restart must go back to this job's checkpoints, although a new job would not.
    run = train.validated(
        *OPTIONS, "trainer.resume_mode=disable", "trainer.logger=[console,wandb,tensorboard]"
    )

    assert_same_run(run, unbroken)
    assert run.saved_steps == unbroken.saved_steps
    assert run.dump(4, "validation") == unbroken.dump(4, "validation")
    assert re.findall(r"no checkpoint yet|after step \d", run.out)[2:] == [
        "no checkpoint yet",
        "after step 2",
        "after step 4",
    ]
    assert run.out.count("Finished all") == run.out.count("step:0 ") == 1 and "with 5 restarts." in run.out
    assert "Run again" not in run.out
    warnings = read_lines(run.folder / "warnings.jsonl")
    for number in range(1, 6):
        text = f"Restart {number} of at most 10, of the workers. Worker 0 died."
        warnings.remove({"step": None, "name": None, "text": text})
    assert warnings == read_lines(unbroken.folder / "warnings.jsonl") != []

    assert [step for step, name in sent if name == "actor/lr"] == [1, 2, 3, 4] and wandb.init.call_count == 1
    scalars = events.EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("actor/lr")
    assert [scalar.step for scalar in scalars] == [1, 2, 3, 4]


def test_no_step_is_lost_while_the_training_workers_can_save(train, shared_run, monkeypatch):
    unbroken = shared_run(*OPTIONS, validated=True)
    fail_on_call(monkeypatch, ColocatedEngine, "sync_weights", 4, WorkerLost("An engine died."))
    run = train.validated(*OPTIONS)
    assert "Resuming after step 3" in run.out
    assert_same_run(run, unbroken)


def test_a_run_from_another_folders_checkpoint_goes_back_to_that_one(train, shared_run, monkeypatch):
    unbroken = shared_run(*OPTIONS, validated=True)
    lose_on_call(monkeypatch, ModelWorker, "update", 2)
    start = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={unbroken.folder}/global_step_2"]
    run = train.validated(*OPTIONS, *start)
    assert run.series("step") == [2, 3, 4] and run.results[1:] == unbroken.results[3:]


def test_a_loss_that_repeats_ends_the_run_with_its_cause(train, monkeypatch):
    def update(worker, *arguments, original=ModelWorker.update):
        if (train.folder / "run1/global_step_1").exists():
            raise WorkerLost("Out of memory.")
        return original(worker, *arguments)

    monkeypatch.setattr(ModelWorker, "update", update)
    run = train.attempt("trainer.save_freq=1")
    assert run.status == 1 and "Error: Out of memory.\n  The run has lost the workers 3 times" in run.err
    assert run.err.count("Warning: Restart") == 2 and "global_step_1. Run again to go on." in run.out


@pytest.mark.parametrize("while_starting", [False, True])
def test_a_signal_stops_a_run_that_would_restart(train, monkeypatch, while_starting):
    def update(*_):
        if not while_starting:
            os.kill(os.getpid(), signal.SIGTERM)
        monkeypatch.setattr(ModelWorker, "__init__", slow_start)
        raise WorkerLost("Worker 0 died.")

    def slow_start(*_):
        started = time.monotonic()
        try:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
        finally:
            assert time.monotonic() - started < 60, "the signal waited for the restart"

    monkeypatch.setattr(ModelWorker, "update", update)
    run = train.attempt()
    assert run.status == 75 and "Lost a worker and stopped, as SIGTERM asked" in run.out
    assert ("Restart 1" in run.err) == while_starting


def test_restarts_are_counted_up_to_the_limit_and_only_new_steps_make_a_loss_a_new_one():
    restarts, loss = RestartLimit(5, [].append), WorkerLost("Died.")
    for step, kind in [(1, "workers"), (1, "workers"), (2, "workers"), (1, "workers"), (2, "engines")]:
        restarts.note_step(step)
        restarts.allow(kind, kind, loss)
    assert restarts.metrics() == {"perf/restarts/workers": 4, "perf/restarts/engines": 1}
    with pytest.raises(WorkerError, match="3 times without getting past step 2"):
        restarts.allow("workers", "workers", loss)
    with pytest.raises(WorkerError, match=r"Died.\ntrainer.max_restarts=5"):
        restarts.allow("engines", "engines", loss)
