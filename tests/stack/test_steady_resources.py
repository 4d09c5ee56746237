"""What a run's processes hold stays flat over 300 steps with validation, dumps and saves."""

from collections import Counter
from contextlib import suppress
from statistics import median

import psutil
import pytest

from tests.local_ray import ray_environment
from tests.runs import TWO, chat_row, write_rows
from tests.tiny import save_tiny_model
from trainer.monitor.reporting import Reporter

pytestmark = pytest.mark.stack

STEPS, EVERY = 300, 10
# Between steps 60 to 100 and steps 260 to 300. One file, thread or process for each save would add 20.
ALLOWED = {"MiB": 8, "files": 2, "threads": 2, "processes": 0}


def holdings():
    """Of this process and all its descendants, which include Ray's."""
    total = Counter()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            # A zombie counts too: it is a process that nobody has waited for.
            total["processes"] += 1
            memory = process.memory_info()
            private = (memory.rss - memory.shared) / 2**20
            total.update(
                {"MiB": private, f"MiB of {process.pid} {process.name().partition('.')[0]}": private}
            )
            total["files"] += process.num_fds()
            total["threads"] += process.num_threads()
    return total


def growth(train, monkeypatch, *overrides):
    samples, report = [], Reporter.metrics

    def measuring(self, step, metrics):
        report(self, step, metrics)
        if step and step % EVERY == 0:
            samples.append(holdings())

    monkeypatch.setattr(Reporter, "metrics", measuring)
    # oneDNN keeps a kernel for each shape up to a limit. With one length, that warm-up ends at once.
    rows = write_rows("rows.jsonl", (chat_row(index, f"Question {index}") for index in range(10)))
    run = train.validated(
        *(f"data.train_files={rows}", "R.ignore_eos=true"),
        f"M.path={save_tiny_model(train.folder / 'tiniest', num_hidden_layers=1)}",
        *("data.train_batch_size=2", "A.ppo_mini_batch_size=2", "R.n=2", "data.max_response_length=3"),
        *("A.optim.lr=1e-5", "reward.num_workers=2", "trainer.logger=[console,tensorboard]"),
        *(
            f"trainer.total_training_steps={STEPS}",
            f"trainer.test_freq={EVERY}",
            f"trainer.save_freq={EVERY}",
        ),
        *("trainer.max_actor_ckpt_to_keep=2", *overrides),
    )
    assert len(run.series("timing_s/save_checkpoint")) == len(samples) == STEPS // EVERY
    assert len(list(run.folder.glob("rollouts/*"))) == STEPS
    assert len(list(run.folder.glob("validation/*"))) == STEPS // EVERY + 1
    early, late = (
        {name: median(sample[name] for sample in span) for name in samples[-1]}
        for span in (samples[5:10], samples[-5:])
    )
    print(*(f"{name}: {early[name]:.1f} -> {late[name]:.1f}" for name in late), sep="\n")
    return {name: late[name] - early[name] for name in ALLOWED if late[name] - early[name] > ALLOWED[name]}


def test_resources_stay_steady_in_one_process(train, monkeypatch):
    assert growth(train, monkeypatch) == {}


def test_resources_stay_steady_on_ray_with_two_workers(train, monkeypatch, tmp_path_factory):
    # The run's Ray gives its workers no more threads than there are cores.
    for name, value in ray_environment(tmp_path_factory.getbasetemp() / "home").items():
        monkeypatch.setenv(name, value)
    store = f"ray_kwargs.ray_init.object_store_memory={200 * 2**20}"
    assert growth(train, monkeypatch, TWO, store) == {}
