"""Whole runs: the loop equals GRPO written the obvious way, learns, and repeats."""

import math
import statistics

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

from tests.obvious import flat, plain_model, plain_scores, relative_error
from tests.runs import chat_row, write_rows
from tests.tiny import BOS, CHAT_TEMPLATE, EOS, FAMILIES, PAD, VOCABULARY, save_tiny_model, tiny_tokenizer
from workers.placement.colocated import ColocatedEngine
from workers.placement.worker import ModelWorker
from workers.training.learner import Learner
from workers.training.optimizer import Optimizer


def obvious_grpo(folder, run, rates):
    """Train plain transformers on a run's dumped responses, with the settings of the test below."""
    model, reference = plain_model(folder), plain_model(folder)
    adamw = torch.optim.AdamW(model.parameters(), betas=(0.8, 0.95), eps=1e-4, weight_decay=0.1)
    for step, rate in enumerate(rates, start=1):
        lines, adamw.param_groups[0]["lr"] = run.dump(step), rate
        scores = torch.tensor([line["score"] for line in lines]).view(-1, 3)
        advantages = ((scores - scores.mean(1, True)) / (scores.std(1, keepdim=True) + 0.01)).flatten()

        def evaluate(model, rows, lines=lines):
            return [plain_scores(model, lines[i]["prompt_ids"], lines[i]["response_ids"], 0.8) for i in rows]

        with torch.no_grad():
            old, ref = evaluate(model, range(12)), evaluate(reference, range(12))
        norms = []
        for rows in [range(9), range(9, 12)] * 2:
            losses = []
            for i, (logprobs, entropy) in zip(rows, evaluate(model, rows), strict=True):
                ratio, advantage, gap = (logprobs - old[i][0]).exp(), advantages[i], ref[i][0] - logprobs
                loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.95, 1.1))
                loss = torch.minimum(loss, -advantage * 1.05) if advantage < 0 else loss
                losses.append(loss - 0.02 * entropy + 0.3 * gap.square() / 2)
            (torch.cat(losses).sum() / len(rows) / 5).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.7).item())
            adamw.step()
            adamw.zero_grad()
        assert run.series("actor/grad_norm")[step - 1] == pytest.approx(statistics.fmean(norms), rel=1e-3)
        entropy = torch.cat([entropy for _, entropy in old]).sum() / 12 / 5
        assert run.series("actor/entropy")[step - 1] == pytest.approx(entropy.item(), rel=1e-4)
    return flat(model.parameters())


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_run_equals_obvious_grpo_on_its_own_samples(train, model_folder, family, device):
    """Every loss and optimizer key is off its default, so each must reach its place."""
    run = train(
        *(f"M.path={model_folder(family)}", f"trainer.device={device}", "A.fsdp_config.dtype=fp32"),
        *("trainer.total_training_steps=4", "R.temperature=0.8", "algorithm.adv_epsilon=0.01"),
        *("A.ppo_mini_batch_size=3", "A.ppo_epochs=2", "A.ppo_micro_batch_size_per_gpu=2"),
        *("A.clip_ratio=0.05", "A.clip_ratio_high=0.1", "A.clip_ratio_c=1.05", "A.entropy_coeff=0.02"),
        *("A.use_kl_loss=true", "A.kl_loss_coef=0.3", "A.kl_loss_type=mse"),
        *("A.loss_agg_mode=seq-mean-token-sum-norm", "A.loss_scale_factor=5"),
        *(
            "A.optim.betas=[0.8,0.95]",
            "A.optim.eps=1e-4",
            "A.optim.weight_decay=0.1",
            "A.optim.clip_grad=0.7",
        ),
        *("A.optim.lr_warmup_steps=1", "A.optim.lr_scheduler_type=cosine", "A.optim.min_lr_ratio=0.2"),
    )
    rates = [0, 1e-3, 0.8e-3, 0.4e-3]
    assert run.series("actor/lr") == pytest.approx(rates)
    assert min(run.series("actor/pg_clipfrac")[1:] + run.series("actor/pg_clipfrac_lower")[1:]) > 0
    start = flat(plain_model(model_folder(family)).parameters())
    assert relative_error(run.weights - start, obvious_grpo(model_folder(family), run, rates) - start) < 2e-3


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_reward_of_a_toy_task_rises(train, precision, device):
    run = train.validated(
        *(f"trainer.device={device}", f"A.fsdp_config.dtype={precision}", "FN.name=letters", "R.n=8"),
        *("A.optim.lr=1e-2", "trainer.total_training_steps=20", "trainer.test_freq=20", "R.ignore_eos=true"),
    )
    before, after = run.series("val-core/toy/acc/mean@1")
    assert after > before + 0.4
    assert "Warning" not in run.err


def test_dr_grpo_does_not_divide(train):
    lines = train("algorithm.norm_adv_by_std_in_grpo=false").dump(1)
    scores = torch.tensor([line["score"] for line in lines]).view(4, 3)
    advantages = torch.tensor([line["advantage"] for line in lines]).view(4, 3)
    torch.testing.assert_close(advantages, scores - scores.mean(1, keepdim=True))


def test_micro_batches_change_no_result(train):
    common = ["A.ppo_mini_batch_size=2", "A.use_kl_loss=true", "A.entropy_coeff=0.01", "A.optim.eps=1e-3"]
    # Sequences of like length, so that no two fit into the memory of one.
    common += ["R.ignore_eos=true", "data.shuffle=false"]
    whole = train(*common)
    for passes, options in [
        (
            12,
            ["A.ppo_micro_batch_size_per_gpu=1", "R.log_prob_micro_batch_size_per_gpu=2", "R.max_num_seqs=2"],
        ),
        (4, ["A.ppo_micro_batch_size_per_gpu=1", "A.use_dynamic_bsz=true", "A.ppo_max_token_len_per_gpu=70"]),
        (
            2,
            [
                "M.enable_gradient_checkpointing=false",
                "A.loss_chunk_size=3",
                "F.log_prob_micro_batch_size_per_gpu=1",
            ],
        ),
    ]:
        split = train(*common, *options)
        assert split.series("perf/micro_batches") == [passes] * 2
        for actual, expected in zip(split.results, whole.results, strict=True):
            assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5)
        torch.testing.assert_close(split.weights, whole.weights)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_first_update_is_on_policy_and_on_the_reference(train, precision, device):
    run = train(f"trainer.device={device}", f"A.fsdp_config.dtype={precision}", "A.use_kl_loss=true")
    assert run.series("actor/ppo_kl") == run.series("actor/pg_clipfrac") == [0, 0]
    first, second = run.series("actor/kl_loss")
    assert first == 0 and second > 1e-4


def test_only_later_mini_batches_get_a_pass_for_old_logprobs(train, monkeypatch):
    scored, score = [], ModelWorker.score

    def recording(worker, role, batch):
        scored.append((role, len(batch.groups)))
        return score(worker, role, batch)

    monkeypatch.setattr(ModelWorker, "score", recording)
    assert train("A.ppo_epochs=2").series("actor/ppo_kl")[0] != 0
    train("A.ppo_mini_batch_size=1")
    assert scored == [("actor", 3)] * 2


@pytest.mark.parametrize("mode", ["token-mean", "seq-mean-token-mean"])
def test_zero_variance_groups_are_left_out_of_updates_and_change_no_result(train, monkeypatch, mode):
    sizes, backward = [], Learner.backward

    def recording(actor, batch, *arguments):
        sizes.append(len(batch.groups))
        return backward(actor, batch, *arguments)

    monkeypatch.setattr(Learner, "backward", recording)
    options = ["FN.name=flat_on_even_rows", "data.shuffle=false", "trainer.total_training_steps=1"]
    options += [f"A.loss_agg_mode={mode}", "A.optim.eps=1e-3"]
    options += ["data.train_batch_size=5", "A.ppo_mini_batch_size=2"]
    # A KL term of weight zero changes nothing, but is logged for every token.
    run, whole = train(*options), train(*options, "A.use_kl_loss=true", "A.kl_loss_coef=0")
    assert sizes == [1, 1, 0, 2, 2, 1]
    assert run.series("training/flat_group_ratio") == [0.6]
    torch.testing.assert_close(run.weights, whole.weights)
    (ours,), (expected,) = run.results, whole.results
    del ours["actor/ppo_kl"]
    assert {"actor/entropy", "actor/pg_clipfrac", "training/rollout_probs_diff_max"} < ours.keys()
    assert ours == pytest.approx({name: expected[name] for name in ours}, rel=1e-4, abs=1e-6)


def test_ppo_kl_is_the_mean_over_the_groups_that_an_update_ran(train):
    options = ["FN.name=flat_on_even_rows", "data.shuffle=false", "trainer.total_training_steps=1"]
    options += ["A.ppo_epochs=2", "R.ignore_eos=true", "A.optim.eps=1e-3", "A.optim.lr=1e-2"]
    # With sums, the zero-variance groups are in no denominator, so the filter leaves the same updates.
    options += ["A.loss_agg_mode=token-sum"]
    filtering = ["algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=seq_reward"]
    sizes = ["data.gen_batch_size=4", "data.train_batch_size=2", "A.ppo_mini_batch_size=2"]
    (ours,), (expected,) = (
        run.series("actor/ppo_kl") for run in (train(*options), train(*options, *filtering, *sizes))
    )
    assert ours == pytest.approx(expected, rel=1e-3) and abs(ours) > 1e-5


def test_rows_with_equal_text_are_separate_groups(train, tmp_path):
    rows = write_rows(tmp_path / "same.jsonl", [chat_row(0)] * 4)
    run = train(f"data.train_files={rows}", "A.optim.lr=0")
    lines = run.dump(1) + run.dump(2)
    assert len({line["uid"] for line in lines}) == 8
    assert len({tuple(line["response_ids"]) for line in lines}) == 24
    for start in range(0, 24, 3):
        assert sum(line["advantage"] for line in lines[start : start + 3]) == pytest.approx(0, abs=1e-5)


def test_skipped_updates_are_counted_and_then_stop_the_run(train, model_folder, tmp_path):
    options = ["FN.name=huge", "algorithm.norm_adv_by_std_in_grpo=false"]
    run = train(*options)
    assert run.series("actor/skipped_updates") == [1, 1]
    assert "skipped" in run.err
    assert torch.equal(run.weights, flat(plain_model(model_folder()).parameters()))
    assert "step 3: the gradient was not finite" in train.refused(*options, "trainer.total_training_steps=5")


def test_a_good_update_ends_a_run_of_skips(train, monkeypatch):
    norms, step = iter([math.nan, math.inf, 1.0] * 2), Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda self, lr: step(self, lr) * 0 + next(norms))
    run = train("A.ppo_epochs=3")
    assert run.series("actor/skipped_updates") == [2, 2]
    assert run.series("actor/grad_norm") == [1, 1]


def test_a_run_repeats_exactly_and_the_seed_changes_it(train):
    options = ["FN.name=noisy", "A.shuffle=true", "A.ppo_mini_batch_size=1", "trainer.total_training_steps=3"]
    first, second = train(*options), train(*options)
    assert first.results == second.results
    assert first.dump(3) == second.dump(3)
    assert torch.equal(first.weights, second.weights)
    assert not torch.equal(first.weights, train(*options, "A.shuffle=false").weights)

    reseeded = train(*options, "trainer.seed=2", "data.seed=1").dump(1)
    assert [line["uid"] for line in reseeded] == [line["uid"] for line in first.dump(1)]
    assert all(a["response_ids"] != b["response_ids"] for a, b in zip(reseeded, first.dump(1), strict=True))


def test_validation_does_not_alter_training(train):
    sampled = ["R.val_kwargs.do_sample=true", "R.val_kwargs.temperature=1", "trainer.test_freq=1"]
    assert torch.equal(train.validated("FN.name=noisy", *sampled).weights, train("FN.name=noisy").weights)


@pytest.mark.parametrize(("actor", "sampler", "limit"), [("fp32", "fp32", 1e-4), ("bf16", "fp32", 0.05)])
def test_the_rollout_engine_follows_the_actor(train, actor, sampler, limit, device):
    precision = [f"trainer.device={device}", f"A.fsdp_config.dtype={actor}", f"R.dtype={sampler}"]
    run = train(*precision, "A.optim.lr=0.02", "R.temperature=0.7", "trainer.total_training_steps=3")
    gaps = run.series("training/rollout_logprobs_diff_mean")
    assert len(gaps) == 3 and limit / 1000 < max(gaps) < limit
    assert "Warning" not in run.err


def test_a_stale_rollout_engine_is_warned_of(train, monkeypatch):
    monkeypatch.setattr(ColocatedEngine, "sync_weights", lambda *_, **__: None)
    run = train(
        "R.dtype=bf16", "R.free_cache_engine=false", "A.optim.lr=0.02", "trainer.total_training_steps=3"
    )
    assert run.err.count("the rollout log-probs are") == 1


@pytest.mark.parametrize("limit", ["top_k=1", "top_p=0.001"])
def test_sampling_keys_reach_training_and_validation_separately(train, limit):
    def varied(lines):
        return len({tuple(line["response_ids"]) for line in lines[:3]}) == 3

    sampled = ["R.val_kwargs.n=3", "R.val_kwargs.temperature=1", "R.val_kwargs.do_sample=true"]
    run = train.validated(f"R.{limit}", *sampled)
    assert not varied(run.dump(1)) and varied(run.dump(0, "validation"))
    run = train.validated(f"R.val_kwargs.{limit}", *sampled)
    assert varied(run.dump(1)) and not varied(run.dump(0, "validation"))
    assert not varied(train.validated(*sampled[:2]).dump(0, "validation"))


@pytest.mark.parametrize("pad", ["<pad>", "</s>", None])
def test_responses_end_at_an_end_token_or_the_limit(train, tmp_path, pad):
    pad_id = {"<pad>": PAD, "</s>": EOS, None: None}[pad]
    folder = save_tiny_model(tmp_path / "model", tokenizer=tiny_tokenizer(pad_token=pad), pad_token_id=pad_id)
    ends = [EOS, *range(40, VOCABULARY, 8)]
    GenerationConfig(eos_token_id=ends).save_pretrained(folder)
    run = train(f"M.path={folder}", "R.n=8", "trainer.total_training_steps=1")
    lines, (metrics,) = run.dump(1), run.metrics
    for line in lines:
        ids = line["response_ids"]
        assert not set(ids[:-1]) & set(ends) and (ids[-1] in ends or len(ids) == 8)
        assert line["output"] == tiny_tokenizer().decode(
            [i for i in ids if i not in ends], skip_special_tokens=True
        )
    assert any(line["response_ids"][-1] not in ends for line in lines)
    assert metrics["response_length/min"] == 1
    # On policy the loss is minus the advantage, averaged over exactly the tokens of the mask.
    by_token = [line["advantage"] for line in lines for _ in line["response_ids"]]
    assert metrics["actor/pg_loss"] == pytest.approx(-statistics.fmean(by_token), abs=1e-6)
    assert train(f"M.path={folder}", "R.ignore_eos=true").series("response_length/min") == [8, 8]


@pytest.mark.parametrize("family", ["gemma2", "mamba"])
def test_the_final_model_is_the_trained_policy(train, tmp_path, family):
    folder = save_tiny_model(tmp_path / "model", **FAMILIES[family])
    GenerationConfig(eos_token_id=[EOS, 9], do_sample=True, temperature=0.3).save_pretrained(folder)
    run = train.validated(f"M.path={folder}", "trainer.test_freq=2", "A.optim.lr=0.01")
    saved = run.folder / "final_model"
    model = plain_model(saved)
    assert run.dump(0, "validation")[0]["response_ids"] != run.dump(2, "validation")[0]["response_ids"]
    for line in run.dump(2, "validation"):
        ids = model.generate(torch.tensor([line["prompt_ids"]]), do_sample=False, max_new_tokens=8)
        assert ids[0].tolist() == line["prompt_ids"] + line["response_ids"]
    assert (model.generation_config.eos_token_id, model.generation_config.temperature) == ([EOS, 9], 0.3)
    assert AutoTokenizer.from_pretrained(saved).chat_template == CHAT_TEMPLATE
    assert "cohort" not in (saved / "config.json").read_text()
    assert run.out.splitlines()[-1] == f"Trained model: {saved}"


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "rwkv", "attention_hidden_size": 32},
        {"model_type": "recurrent_gemma", "lru_width": 32, "block_types": ["recurrent", "attention"]},
    ],
    ids=lambda settings: settings["model_type"],
)
def test_recurrent_models_sample_exactly_and_are_saved(train, tmp_path, settings):
    run = train(f"M.path={save_tiny_model(tmp_path / 'model', **settings)}")
    assert max(run.series("training/rollout_logprobs_diff_mean")) < 1e-4
    assert not torch.equal(run.weights, flat(plain_model(tmp_path / "model").parameters()))


def test_each_response_gets_its_own_reward_model_score(train, tmp_path, device):
    tokenizer = tiny_tokenizer("{{ bos_token }}{% for m in messages %}[{{ m.content }}]{% endfor %}")
    folder = save_tiny_model(
        tmp_path / "rm", "llama", tokenizer, AutoModelForSequenceClassification, num_labels=2
    )
    options = ["FN.path=null", "RM.enable=true", f"RM.model_path={folder}", f"trainer.device={device}"]
    assert "reward.reward_model.label" in train.refused(*options)
    assert "2048 tokens" in train.refused(*options, "RM.label=1", "RM.max_length=4096")

    options += ["RM.label=1", "RM.rollout.dtype=float32", "data.max_response_length=2"]
    run, model = train(*options), AutoModelForSequenceClassification.from_pretrained(folder)
    for line in run.dump(1):
        question = chat_row(line["extra_info"]["index"])["prompt"][0]["content"]
        answer = tokenizer.decode([token for token in line["response_ids"] if token != EOS])
        ids = tokenizer.encode(f"[{question}][{answer}]")
        assert ids[0] == BOS
        assert line["score"] == pytest.approx(model(torch.tensor([ids])).logits[0, 1].item(), abs=1e-4)
    assert run.series("reward/rm_truncated/mean") == [0, 0]
    assert train(*options, "RM.max_length=12").series("reward/rm_truncated/mean") == [1, 1]
