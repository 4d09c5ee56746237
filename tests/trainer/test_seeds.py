"""A user's function draws from seeded global generators, and the caller's are left as they were."""

import random

import numpy as np
import pytest
import torch

from trainer.base.seeds import seeded_globally


def draws():
    return random.random(), np.random.random(), torch.rand(()).item()


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def test_draws_depend_only_on_the_seed_and_the_identity():
    def drawn(callers_seed, *identity):
        seed_all(callers_seed)
        with seeded_globally(*identity):
            return draws()

    assert drawn(0, 1, 5) == drawn(9, 1, 5)
    assert not set(drawn(0, 1, 5)) & {*drawn(0, 1, 6), *drawn(0, 2, 5)}


def test_the_callers_generators_are_restored_even_after_an_error():
    seed_all(0)
    expected = draws()
    seed_all(0)
    with pytest.raises(KeyError), seeded_globally(1):
        raise KeyError(draws())
    assert draws() == expected


def test_cuda_is_neither_seeded_nor_initialised(monkeypatch):
    for name in ("manual_seed", "manual_seed_all", "get_rng_state", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: pytest.fail(f"{name} was called"))
    with seeded_globally(1):
        draws()


def test_a_run_repeats_with_a_loss_that_draws_random_numbers(train, tmp_path):
    source = "import torch\ndef noisy(logprobs): return logprobs * torch.rand_like(logprobs)"
    (tmp_path / "loss.py").write_text(source)
    losses = []
    for callers_seed in (0, 1):
        seed_all(callers_seed)
        losses.append(train("A.policy_loss={path:loss.py,loss_mode:noisy}").series("actor/pg_loss"))
    assert losses[0] == losses[1]
