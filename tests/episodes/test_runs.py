"""Whole runs in which rows of several agents, and single replies, share each batch."""

import shutil
import statistics

import pytest
import torch

from tests.episodes.sample_agents import AGENTS, agent_of, appends, mixed_rows
from tests.evaluations import Evaluator
from tests.local_vllm import VLLM_SHAPE
from tests.obvious import flat_gradient, plain_model, relative_error
from tests.runs import STEADY, TWO, assert_close_runs, assert_same_run, chat_row, read_lines, write_rows
from tests.tiny import save_tiny_model
from tests.trainer.test_images import parquet, pictured
from trainer import check, rescore
from trainer.episodes.agent import EpisodeResult
from trainer.setup.episodes.agents import BUILDERS
from trainer.store import checkpoints

SEEING = """
import zlib

def compute_score(solution_str, extra_info, **_):
    seen = {name: extra_info.get(name) for name in ("num_turns", "tool_rewards", "state")}
    return {"score": zlib.crc32(solution_str.encode()) / 2**32, "seen": seen, "messages": solution_str}
"""


async def judges(session, row):
    await appends(session, row)
    if row.extra_info["index"] == 3 and session.seed % 2:
        raise ConnectionError("the sandbox is away")
    return EpisodeResult(reward=session.seed % 7 / 7)


@pytest.fixture
def mixed(train, monkeypatch, tmp_path):
    for name, function in AGENTS.items():
        monkeypatch.setitem(BUILDERS, name, lambda _, function=function: agent_of(function))
    monkeypatch.setitem(BUILDERS, "judges", lambda _: agent_of(judges, gives_reward=True))
    (tmp_path / "seeing.py").write_text(SEEING)
    rows = mixed_rows(tmp_path / "mixed.jsonl")
    sizes = ["data.max_response_length=72", "data.max_prompt_length=64", "data.shuffle=false"]
    return [f"data.train_files={rows}", f"FN.path={tmp_path / 'seeing.py'}", *sizes]


def plain_gradient(model, lines):
    """Of GRPO's first update, where every ratio is 1, with the mean over each episode's tokens."""
    for line in lines:
        tokens = sum(sum(sequence["loss_mask"]) for sequence in line["sequences"])
        for sequence in line["sequences"]:
            ids, mask = torch.tensor(sequence["token_ids"]), torch.tensor(sequence["loss_mask"])
            logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            (-line["advantage"] * (logprobs * mask[1:]).sum() / tokens / len(lines)).backward()
    return flat_gradient(model.parameters())


def test_the_gradient_is_that_of_plain_transformers_on_the_dumped_sequences(train, mixed, monkeypatch):
    gradients, step = [], torch.optim.AdamW.step

    def noting(optimizer, *arguments):
        gradients.append(flat_gradient(p for group in optimizer.param_groups for p in group["params"]))
        return step(optimizer, *arguments)

    monkeypatch.setattr(torch.optim.AdamW, "step", noting)
    options = ["A.loss_agg_mode=seq-mean-token-mean", "A.optim.clip_grad=1e9", "A.optim.weight_decay=0"]
    run = train(*mixed, *options, "trainer.total_training_steps=1")
    lines, (metrics,) = run.dump(1), run.metrics
    assert relative_error(gradients[0], plain_gradient(plain_model(train.model), lines)) < 1e-4
    assert metrics["training/rollout_logprobs_diff_mean"] < 1e-5
    assert [len(line["sequences"]) for line in lines] == [1] * 3 + [3] * 6 + [1] * 3

    # Each episode is one sample of its group, however many turns and sequences it has.
    for first in range(0, 12, 3):
        scores = [line["score"] for line in lines[first : first + 3]]
        expected = [
            (score - statistics.fmean(scores)) / (statistics.stdev(scores) + 1e-6) for score in scores
        ]
        assert [line["advantage"] for line in lines[first : first + 3]] == pytest.approx(expected, abs=1e-5)

    for line in lines[:3]:
        turns = len(line["messages"]) // 2
        assert line["seen"] == {"num_turns": 2 * turns, "tool_rewards": [0.5] * turns, "state": [turns]}
        assert line["reward/messages"] == line["output"]
        assert ("result 0" in line["output"]) == (turns > 1)
    assert lines[-1]["seen"] == {"num_turns": 2, "tool_rewards": [], "state": None}
    assert metrics["training/trained_tokens"] == sum(len(line["response_ids"]) for line in lines)
    assert metrics["num_turns/mean"] == statistics.fmean(line["seen"]["num_turns"] for line in lines)
    assert metrics["response_length/mean"] == statistics.fmean(line["response_tokens"] for line in lines)
    assert metrics["episodes/sequences/mean"] == 2
    assert metrics["timing_s/agent_loop/generate_sequences/min"] > 0


def test_a_truncated_episode_is_masked_in_all_its_turns(train, mixed):
    run = train(*mixed, "algorithm.mask_truncated_responses=true", "trainer.total_training_steps=1")
    lines = run.dump(1)
    assert any(len(line["sequences"]) > 1 and not line["response_ended"] for line in lines)
    kept = sum(len(line["response_ids"]) for line in lines if line["response_ended"])
    assert run.series("training/trained_tokens") == [kept]


def test_partial_episodes_resume_exactly_with_lora_and_a_filter(train, mixed, tmp_path):
    options = [*mixed, "R.partial_rollout=true", "R.oversample_ratio=1", "R.max_staleness=2", "M.lora_rank=2"]
    options += ["algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=seq_reward"]
    options += ["R.agent.default_agent_loop=appends", "trainer.total_training_steps=3", "trainer.save_freq=1"]
    run = train(*options)
    assert '"replies": {"' in (checkpoints.folder_of(run.folder, 1) / checkpoints.BUFFER).read_text()
    assert max(run.series("rollout/staleness/max")) > 0
    again = shutil.copytree(run.folder, tmp_path / "again")
    (again / checkpoints.LATEST).write_text("1")
    assert_same_run(train(*options, folder=again), run)


def test_a_critic_trains_and_an_evaluation_and_a_rescoring_repeat_the_run(train, mixed, capsys, tmp_path):
    rows = f"data.val_files={tmp_path / 'mixed.jsonl'}"
    run = train.validated(*mixed, rows, "algorithm.adv_estimator=gae", "trainer.total_training_steps=1")
    assert run.metrics[0]["val-aux/num_turns/max"] == 8
    evaluated = Evaluator(train, capsys)(*mixed, rows)
    assert evaluated.dump(0, "samples") == run.dump(0, "validation")

    assert (
        rescore.main(
            [
                str(run.folder),
                "-o",
                str(tmp_path / "new"),
                f"reward.custom_reward_function.path={tmp_path / 'seeing.py'}",
            ]
        )
        == 0
    )
    for old, new in zip(
        run.dump(0, "validation"), read_lines(tmp_path / "new/validation/0.jsonl"), strict=True
    ):
        assert new == old | {"old_score": old["score"]}


def test_an_agent_that_gives_the_reward_needs_no_other_and_its_failures_follow_the_policy(
    train, mixed, capsys
):
    train.use_defaults("FN.path")
    options = [*mixed[2:], "R.agent.default_agent_loop=judges", "R.n=6", "trainer.total_training_steps=1"]
    assert check.main(train.arguments(*options)) == 0
    assert "judges, which may give the reward" in capsys.readouterr().out
    assert "ConnectionError: the sandbox is away" in train.refused(*options)
    run = train(*options, "reward.on_failure=skip", "reward.max_failure_ratio=0.3")
    assert 0 < run.metrics[0]["rollout/unscored_responses"] == 24 - len(run.dump(1))
    assert all(line["score"] == line["cohort/episode"]["reward"] for line in run.dump(1))


def test_a_check_does_not_blame_a_reward_for_the_fields_that_only_an_episode_has(
    train, mixed, tmp_path, capsys
):
    (tmp_path / "state.py").write_text("def compute_score(extra_info, **_): return extra_info['state'][0]")
    options = [*mixed[2:], f"FN.path={tmp_path / 'state.py'}", "R.agent.default_agent_loop=appends"]
    assert check.main(train.arguments(*options)) == 0
    assert "It was a single reply" in " ".join(capsys.readouterr().err.split())


def test_what_cannot_run_is_refused_before_any_weights_load(train, mixed, no_weights, tmp_path, capsys):
    assert "default_agent_loop is 'other', which is no agent" in train.refused(
        "R.agent.default_agent_loop=other"
    )
    rows = write_rows(tmp_path / "odd.jsonl", [chat_row(0, agent_name=" Appends"), chat_row(1, agent_name=3)])
    assert "line 2: agent_name is 3, which is no agent" in train.refused(f"data.train_files={rows}")
    endpoint = ["eval.endpoint.url=http://127.0.0.1:1/v1", "R.agent.default_agent_loop=appends"]
    assert "need token ids" in Evaluator(train, capsys).refused(*endpoint)


def test_an_episode_reads_its_rows_images(train, mixed, vision_folder, tmp_path):
    rows = parquet(tmp_path / "pictured.parquet", map(pictured, range(4)))
    options = [
        f"M.path={vision_folder('qwen2_vl')}",
        rows,
        "data.max_prompt_length=200",
    ]
    run = train(*mixed, *options, "R.agent.default_agent_loop=appends", "trainer.total_training_steps=1")
    assert run.metrics[0]["num_turns/max"] > 2
    assert run.metrics[0]["training/rollout_logprobs_diff_mean"] < 1e-4


def test_two_workers_equal_one(train, mixed, cluster):
    assert_close_runs(train(*mixed, STEADY, TWO), train(*mixed, STEADY), train.model)


@pytest.mark.stack
def test_vllm_samples_each_turn_in_the_context_that_is_trained(train, mixed, cluster, tmp_path):
    model = save_tiny_model(tmp_path / "model", **VLLM_SHAPE)
    run = train(*mixed, f"M.path={model}", "R.name=vllm", "R.enforce_eager=true", "A.optim.lr=0.02")
    assert run.series("episodes/sequences/mean") == [2, 2]
    assert 0 < max(run.series("training/rollout_logprobs_diff_mean")) < 1e-4


def test_continuous_scheduling_carries_episodes_over_weight_syncs(train, mixed, cluster):
    separate = ["actor_rollout_ref.hybrid_engine=false", "R.nnodes=1", "R.n_gpus_per_node=1"]
    options = ["R.scheduling=continuous", "R.max_staleness=2", "trainer.total_training_steps=4"]
    run = train.validated(*mixed, *separate, *options, "trainer.test_freq=2", "A.optim.lr=1e-9")
    assert 0 < max(run.series("rollout/staleness/max")) <= 2
    assert run.series("rollout/discarded_responses") == [0] * 4
    assert max(run.series("training/rollout_logprobs_diff_mean")) < 1e-4


@pytest.mark.stack
def test_a_teacher_reads_episodes_in_the_students_context_under_continuous_scheduling(train, mixed, cluster):
    keys = ["actor_rollout_ref.hybrid_engine=false", "R.nnodes=1", "R.n_gpus_per_node=1", "A.optim.lr=1e-9"]
    keys += ["R.scheduling=continuous", "R.max_staleness=2", "distillation.enabled=true"]
    keys += [f"distillation.teacher_models.teacher_model.model_path={train.model}"]
    run = train(*mixed, *keys, "distillation.distillation_loss.loss_mode=reverse_kl")
    assert run.series("actor/distillation/loss_max") == pytest.approx([0, 0], abs=1e-5)
