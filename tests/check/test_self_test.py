"""The self-test passes on sound workers, and a planted fault fails exactly its own comparison."""

import re
from dataclasses import replace
from functools import partial

import pytest

from tests.local_vllm import VLLM_SHAPE
from tests.runs import TWO
from tests.tiny import save_tiny_model
from tests.tiny_vision import picture
from tests.trainer.test_images import FROZEN, parquet, pictured
from trainer.algorithms.aggregation import Totals
from trainer.algorithms.objective import Objective
from trainer.check.self_test.comparisons import DIRECTION, ENGINE, EXPORT, SHARING, SPLITTING
from workers.model import lora
from workers.packing import Pack
from workers.placement.colocated import ColocatedEngine
from workers.training.saving import LearnerWeights

LORA = ("M.lora_rank=4", "A.use_kl_loss=true")
BFLOAT16 = "A.fsdp_config.dtype=bfloat16"
slow = partial(pytest.param, marks=pytest.mark.stack)


def failed(checked):
    verdicts = dict(re.findall(r"\n  (\S.*?)  +(ok|FAILED);.*tolerance", checked.section("Self-test")))
    assert list(verdicts) == [ENGINE, SHARING, SPLITTING, DIRECTION, EXPORT], checked.err
    failures = [name for name, verdict in verdicts.items() if verdict == "FAILED"]
    assert len(checked.problems) == len(failures)
    return failures


def responses_see_their_siblings(monkeypatch):
    feed = Pack.append

    def leaky(self, token_ids, prefix):
        tokens = feed(self, token_ids, prefix)
        if tokens and prefix:
            self.segments[-1] = replace(self.segments[-1], prefix=range(prefix.start, tokens.start))
        return tokens

    monkeypatch.setattr(Pack, "append", leaky)


def the_sync_is_skipped(monkeypatch):
    monkeypatch.setattr(ColocatedEngine, "sync_weights", lambda self, version: None)


def each_micro_batch_takes_its_own_mean(monkeypatch):
    loss = Objective.__call__

    def local_mean(self, totals, outputs, batch):
        return loss(self, Totals.of(batch, totals.scale_factor), outputs, batch)

    monkeypatch.setattr(Objective, "__call__", local_mean)


def the_gradient_has_the_wrong_sign(monkeypatch):
    loss = Objective.__call__

    def flipped(self, *arguments):
        value, metrics = loss(self, *arguments)
        return -value, metrics

    monkeypatch.setattr(Objective, "__call__", flipped)


def the_export_drops_the_adapter(monkeypatch):
    save, merged = LearnerWeights.save_pretrained, lora.merged

    def without_adapter(self, *arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                lora, "merged", lambda m, base, new: merged(m, base, {n: 0 * w for n, w in new.items()})
            )
            save(self, *arguments)

    monkeypatch.setattr(LearnerWeights, "save_pretrained", without_adapter)


@pytest.mark.parametrize("precision", [(), slow((BFLOAT16,))], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("plant", "name"),
    [
        (responses_see_their_siblings, SHARING),
        (the_sync_is_skipped, ENGINE),
        (each_micro_batch_takes_its_own_mean, SPLITTING),
        (the_gradient_has_the_wrong_sign, DIRECTION),
        (the_export_drops_the_adapter, EXPORT),
    ],
)
def test_a_planted_fault_fails_its_own_comparison(check, monkeypatch, plant, name, precision):
    plant(monkeypatch)
    # An engine that stays awake keeps the weights that it has.
    assert failed(check("--model", *LORA, "R.free_cache_engine=false", *precision)) == [name]


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", ()),
        slow("gemma2", (BFLOAT16, "A.fsdp_config.param_offload=true", "R.temperature=0.1", "R.top_p=0.9")),
        slow("mixtral", ("algorithm.adv_estimator=gae", "A.loss_agg_mode=seq-mean-token-mean")),
    ],
)
def test_sound_workers_pass_and_nothing_is_left(check, train, model_folder, family, overrides):
    before = set(train.folder.iterdir())
    assert failed(check("--model", f"M.path={model_folder(family)}", *overrides)) == []
    assert {path.name for path in set(train.folder.iterdir()) - before} <= {"__pycache__"}


@pytest.mark.parametrize(("family", "overrides"), [("qwen2_5_vl", ()), slow("idefics3", (FROZEN, *LORA))])
def test_workers_that_read_images_pass(check, vision_folder, tmp_path, family, overrides):
    rows = (pictured(index, "<image><image>?", images=[picture(), picture(16, 40)]) for index in range(4))
    options = [f"M.path={vision_folder(family)}", parquet(tmp_path / "seen.parquet", rows), *overrides]
    assert failed(check("--model", *options)) == []


@pytest.mark.stack
def test_a_starting_adapter_is_part_of_the_plain_model(check, train):
    adapter = train("M.lora_rank=4", "A.optim.lr=0.05").folder / "final_model/lora_adapter"
    assert failed(check("--model", f"M.lora_adapter_path={adapter}")) == []


@pytest.mark.stack
def test_a_users_loss_that_mixes_responses_is_caught(check, train):
    code = (
        "def mine(logprobs, advantages, **_):\n    return -advantages * logprobs / "
        "logprobs.detach().abs().sum()\n"
    )
    (train.folder / "loss.py").write_text(code)
    assert SPLITTING in failed(check("--model", "A.policy_loss.path=loss.py", "A.policy_loss.loss_mode=mine"))


@pytest.mark.stack
def test_sharded_workers_on_ray_pass(check, cluster):
    assert failed(check("--model", TWO, *LORA, "A.fsdp_config.ulysses_sequence_parallel_size=2")) == []


@pytest.mark.stack
def test_vllm_passes(check, cluster, tmp_path):
    model = save_tiny_model(tmp_path / "model", **VLLM_SHAPE)
    assert failed(check("--model", f"M.path={model}", "R.name=vllm", "R.enforce_eager=true")) == []
