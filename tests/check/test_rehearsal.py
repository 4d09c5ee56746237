"""The rehearsal reports each kind of failure, and its comparison of memory passes and can fail."""

import os
import signal
from functools import partial

import pytest

from benchmarks.rehearsal import memory, shapes
from benchmarks.rehearsal.checks import Check, require, run_checks


def test_a_wrong_value_an_error_and_a_kill_each_fail_their_own_check(capfd):
    checks = [
        Check("right", lambda: os.write(2, b"chatter") and "seen"),
        Check("wrong", partial(require, "the size", 1, 2)),
        Check("error", lambda: 1 / 0),
        Check("killed", lambda: os.kill(os.getpid(), signal.SIGKILL)),
    ]
    assert sorted(run_checks(checks, jobs=2)) == ["error", "killed", "wrong"]
    printed = capfd.readouterr().out
    assert "ok      right: seen" in printed and "chatter" not in printed
    assert "the size: expected 2, but found 1" in printed
    assert "ZeroDivisionError" in printed and "killed: ended by signal 9" in printed


@pytest.mark.stack
def test_the_estimate_is_near_the_peaks_of_a_short_model_and_a_wrong_one_fails(monkeypatch, capfd):
    """With two blocks and a tied vocabulary, FSDP's buffers and the embedding's gradients make the peaks."""
    monkeypatch.setitem(shapes.SHAPES["Qwen/Qwen2.5-3B-Instruct"], "num_hidden_layers", 2)
    compare = partial(memory.compare_memory, "run_hh_ppo_reward_model", 64, [])

    def without_gathered_weights():
        monkeypatch.setattr(memory, "_UNSEEN", (*memory._UNSEEN, "gathered weights"))
        return compare()

    assert run_checks([Check("whole", compare), Check("part", without_gathered_weights)], jobs=1) == ["part"]
    assert "part: an estimate is off by more than 10%" in capfd.readouterr().out
