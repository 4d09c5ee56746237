"""By default every ending, normal or not, keeps the last trained step."""

import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from tests.obvious import plain_model
from tests.runs import Run, assert_same_run, chat_row, write_rows
from tests.trainer.saved_runs import write_checkpoint
from trainer.config.keys import defaults, nest
from trainer.config.load import load
from trainer.monitor.reporting import Reporter
from trainer.run import training
from trainer.store import checkpoints, saving
from workers.errors import WorkerError
from workers.placement.colocated import ColocatedEngine
from workers.placement.worker import ModelWorker

# Step n trains on rows 4n - 4 to 4n - 1.
FIVE_STEPS = ("trainer.total_training_steps=5", "data.shuffle=false", "FN.name=outage")
OFF = ("trainer.save_interval_minutes=null", "trainer.save_final_model=false")


@pytest.fixture
def train(train):
    """With no key about saving."""
    train.use_defaults("trainer.save_interval_minutes")
    write_rows(train.train_file, map(chat_row, range(20)))
    return train


@pytest.fixture(scope="module")
def _unbroken_runs():
    return {}


@pytest.fixture
def unbroken(train, _unbroken_runs):
    """`FIVE_STEPS` without a failure. It runs once, before the test can patch anything."""
    if not _unbroken_runs:
        _unbroken_runs[FIVE_STEPS] = train(*FIVE_STEPS)
    return _unbroken_runs[FIVE_STEPS]


def fail_on_call(monkeypatch, owner, name, number, error):
    calls, original = [], getattr(owner, name)

    def failing(*arguments, **options):
        calls.append(None)
        if len(calls) == number:
            raise error
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)


def test_a_run_keeps_its_model_and_can_be_extended_unless_told_not_to(train):
    first = train()
    assert (first.folder / "final_model/model.safetensors").exists() and first.saved_steps == [2]
    longer = train("trainer.total_training_steps=3", folder=first.folder)
    assert "Resuming after step 2" in longer.out and longer.saved_steps == [3]
    assert_same_run(longer, train("trainer.total_training_steps=3"))
    unsaved = train(*OFF)
    assert not list(unsaved.folder.glob("[fg]*")) and "saves no weights" in unsaved.err


def test_a_checkpoint_comes_every_half_hour_and_replaces_only_automatic_ones(train, monkeypatch):
    """Each step takes 20 minutes."""
    clock, seen, log = [0], {}, Reporter.metrics

    def logging(reporter, step, metrics):
        seen[step] = checkpoints.steps_in(train.folder / "run1")
        log(reporter, step, metrics)

    def sync_weights(engine, version, sync=ColocatedEngine.sync_weights):
        clock[0] += 20 * 60 * (version > 0)
        sync(engine, version)

    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(ColocatedEngine, "sync_weights", sync_weights)
    monkeypatch.setattr(Reporter, "metrics", logging)
    train("trainer.total_training_steps=8", "trainer.save_freq=5")
    assert seen == {1: [], 2: [2], 3: [2], 4: [4], 5: [5], 6: [5], 7: [5, 7], 8: [5, 8]}


def test_an_automatic_checkpoint_does_not_count_against_the_limit(tmp_path):
    for step, is_automatic in [(1, False), (2, False), (3, True), (4, True)]:
        write_checkpoint(tmp_path, step, is_automatic=is_automatic)
    checkpoints.prune(tmp_path, 2, None)
    assert checkpoints.steps_in(tmp_path) == [1, 2, 4]


@pytest.mark.parametrize("saving", [[], ["trainer.save_freq=5"]])
def test_a_reward_that_fails_in_step_4_leaves_step_3(train, unbroken, tmp_path, saving):
    (tmp_path / "outage").write_text("13")
    failed = train.attempt(*FIVE_STEPS, *saving)
    assert (failed.status, failed.saved_steps, failed.series("step")) == (1, [3], [1, 2, 3])
    assert "the judge is away" in failed.err and "global_step_3. Run again to go on." in failed.out
    (tmp_path / "outage").unlink()
    assert_same_run(train(*FIVE_STEPS, *saving, folder=failed.folder), unbroken)


@pytest.mark.parametrize(
    ("owner", "method", "call", "error", "saved"),
    [
        (Reporter, "training_responses", 3, OSError(5, "Input/output error"), 2),
        (ModelWorker, "update", 3, WorkerError("A worker failed."), 2),
        # The first call comes before training, and the step is whole before the others.
        (ColocatedEngine, "sync_weights", 3, RuntimeError("A fault of the engine."), 2),
        (ModelWorker, "update", 3, KeyboardInterrupt(), 2),
    ],
)
def test_any_other_failure_leaves_the_last_whole_step(
    train, unbroken, monkeypatch, owner, method, call, error, saved
):
    fail_on_call(monkeypatch, owner, method, call, error)
    failed = train.attempt(*FIVE_STEPS)
    assert failed.status != 0 and failed.saved_steps == [saved]
    assert_same_run(train(*FIVE_STEPS, folder=failed.folder), unbroken)


def test_weights_from_the_middle_of_a_step_are_never_saved_as_a_whole_one(train, monkeypatch):
    fail_on_call(monkeypatch, ModelWorker, "update", 4, WorkerError("A worker failed."))
    failed = train.attempt(*FIVE_STEPS, "A.ppo_mini_batch_size=2")
    assert (failed.status, failed.saved_steps) == (1, []) and "Step 1 cannot be saved" in failed.err


def test_a_rescue_that_fails_does_not_hide_the_failure(train, tmp_path, monkeypatch):
    (tmp_path / "outage").write_text("5")
    fail_on_call(monkeypatch, ModelWorker, "save", 1, OSError(28, "No space left on device"))
    failed = train.attempt(*FIVE_STEPS)
    assert "No space left" in failed.err and "the judge is away" in failed.err.partition("Error: ")[2]


@pytest.mark.parametrize("saving", [[], ["trainer.save_freq=2"]])
def test_a_failed_last_validation_keeps_the_step_and_is_repeated(train, tmp_path, saving):
    options = ["FN.name=outage", "trainer.test_freq=9", "trainer.val_before_train=false", *saving]
    options += [f"data.val_files={train.val_file}"]
    (tmp_path / "outage").write_text("22")
    failed = train.attempt(*options)
    assert (failed.status, failed.saved_steps) == (1, [2])
    (tmp_path / "outage").unlink()
    resumed = train(*options, folder=failed.folder)
    assert resumed.series("val-core/toy/acc/mean@1") and resumed.series("step") == [1, 2]
    assert (resumed.folder / checkpoints.BEST).exists() == bool(saving)
    assert_same_run(resumed, train(*options))


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 75), ("SIGHUP", 75), ("SIGINT", 130)])
def test_a_signal_saves_the_step_by_default(train, tmp_path, name, status):
    (tmp_path / "signal").write_text(name)
    earlier = signal.signal(signal.Signals[name], signal.default_int_handler)
    try:
        stopped = train.attempt(*FIVE_STEPS, "FN.name=signalling")
    finally:
        signal.signal(signal.Signals[name], earlier)
    assert (stopped.status, stopped.saved_steps) == (status, [2]) and "Run again to go on" in stopped.out


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_during_start_up_exits_at_once(train, monkeypatch, name):
    def slow_start(*_):
        go.set()
        started = time.monotonic()
        try:
            time.sleep(60)
        finally:
            waits.append(time.monotonic() - started)

    def take_the_signal():
        """As a library's thread that is older than the run, and so does not block it."""
        go.wait(60)
        time.sleep(0.1)
        signal.pthread_kill(threading.get_ident(), signal.Signals[name])

    go, waits = threading.Event(), []
    threading.Thread(target=take_the_signal, daemon=True).start()

    monkeypatch.setattr(training, "start", slow_start)
    stopped = train.attempt()
    assert stopped.status == 75 and f"Trained nothing and stopped, as {name} asked" in stopped.out
    assert waits[0] < 60, "the signal waited for the start to end"


def test_a_disk_without_room_is_refused_before_any_weights_load(train, monkeypatch, request):
    saved = train("trainer.save_freq=2").folder
    checkpoint = sum(file.stat().st_size for file in saved.glob("global_step_2/actor/*.distcp"))

    def leave(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))

    leave(3 * checkpoint)
    assert "this run's 5 will not fit" in train(*FIVE_STEPS, "trainer.save_freq=1").err
    leave(0)
    train(*OFF)
    leave(checkpoint)
    request.getfixturevalue("no_weights")
    assert "trainer.default_local_dir to a larger disk" in train.refused()


def test_a_disk_that_admitted_a_run_admits_its_resume_after_a_kill_in_a_save(train, monkeypatch):
    folder = train().folder
    weights = sum(weight.numel() for weight in plain_model(train.model).parameters())
    (folder / ".global_step_3.partial").mkdir()
    (folder / ".global_step_3.partial/shard").write_bytes(bytes(6 * weights))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=7 * weights))
    assert train("trainer.total_training_steps=3", folder=folder).saved_steps == [3]


def test_another_thread_can_train_and_the_callers_handlers_and_generators_stay(train):
    def global_state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return handlers, generators

    # With a critic and an adapter, whose first weights are random.
    options = ["algorithm.adv_estimator=gae", "M.lora_rank=2", "FN.name=noisy", "data.shuffle=false"]
    expected, run = train(*options), Run(0, "", "", train.folder / "threaded")
    given = OmegaConf.from_dotlist(train.arguments(*options, f"trainer.default_local_dir={run.folder}"))
    config, before = load(OmegaConf.merge(nest(dict(defaults())), given)).config, global_state()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(training.train, config).result()
    assert global_state() == before
    assert_same_run(run, expected)
