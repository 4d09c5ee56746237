"""Speed and memory in a run's metrics, the page that explains them all, and a step whose validation fails."""

import itertools
import re
import sys
from dataclasses import replace

import psutil
import pytest

from tests.cases import ROOT
from tests.runs import chat_row, read_lines, write_rows
from trainer.base.console import Console
from trainer.store import checkpoints
from workers.model import flops
from workers.model.files.loading import load_meta_model
from workers.packing import GroupShape
from workers.placement.worker import ModelWorker

PAGE = (ROOT / "docs/metrics.md").read_text()


def test_mfu_counts_each_prompt_once_and_no_pass_for_a_zero_variance_group(train):
    run = train("trainer.peak_tflops=2", "FN.name=flat_on_even_rows", "data.shuffle=false", "A.ppo_epochs=2")
    metrics, lines = run.metrics[0], run.dump(1)
    groups = [
        GroupShape(len(lines[i]["prompt_ids"]), [len(line["response_ids"]) for line in lines[i : i + 3]])
        for i in range(0, 12, 3)
    ]
    costs = flops.costs_of(load_meta_model(train.model, False))
    needed = 2 * (flops.forward(costs, groups[1::2]) + flops.backward(costs, groups[1::2]))
    assert metrics["perf/mfu/actor"] == pytest.approx(needed / metrics["timing_s/update_actor"] / 2e12)
    assert 0.95 < metrics["perf/cpu_memory_used_gb"] * 2**30 / psutil.Process().memory_info().rss < 50
    assert not {"perf/max_memory_allocated_gb", "perf/mfu/critic"} & set(metrics)
    assert re.search(r"step:1 .* perf/throughput:.* perf/mfu/actor:", run.out)


def test_sampled_tokens_count_dropped_groups_and_buffered_ones_once(train):
    def sampled(run):
        return [round(step["perf/sampled_tokens_per_second"] * step["timing_s/gen"]) for step in run.metrics]

    filtering = ["algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=seq_reward"]
    run = train("R.ignore_eos=true", "FN.name=flat_on_even_rows", *filtering)
    assert sampled(run) == [8 * started for started in run.series("rollout/started_responses")]
    assert sampled(run)[0] > 8 * 12
    partial = ["R.partial_rollout=true", "R.max_staleness=2", "R.oversample_ratio=0.5"]
    run = train("R.ignore_eos=true", *partial)
    assert sum(sampled(run)) == 8 * sum(run.series("rollout/started_responses"))


def test_an_unknown_gpu_gets_its_memory_one_warning_and_no_mfu(train, monkeypatch):
    on_cpu = ModelWorker.usage
    gpu = {"device_name": "Tiny GPU", "allocated": 2**30, "reserved": 2**31, "peak_rates": {}}
    monkeypatch.setattr(ModelWorker, "usage", lambda self: [replace(on_cpu(self)[0], **gpu)])
    run = train()
    assert run.err.count("Tiny GPU is not known. Set trainer.peak_tflops") == 1
    assert [w["step"] for w in read_lines(run.folder / "warnings.jsonl") if "Tiny" in w["text"]] == [1]
    assert run.series("perf/mfu/actor") == []
    assert run.series("perf/max_memory_allocated_gb") == [1, 1]
    assert run.series("perf/max_memory_reserved_gb") == [2, 2]
    assert undocumented(run) == []


def test_a_terminal_gets_the_speeds_that_fit(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "70")
    Console().step(1, {"critic/score/mean": 0.5, "perf/throughput": 900, "perf/mfu/actor": 0.25}, 61)
    assert capsys.readouterr().out == "step:1 - critic/score/mean:0.5 - perf/throughput:900 - left:01:01\n"
    Console().step(1, {"perf/mfu/actor": 0.25, "perf/cpu_memory_used_gb": 3}, None)
    assert capsys.readouterr().out == "step:1 - perf/mfu/actor:0.25 - perf/cpu_memory_used_gb:3\n"


def names_on_the_page():
    """`a/{b,c}` stands for two."""
    yield from names_in(PAGE.partition("## Training metrics")[2].replace(section("Distillation"), ""))
    yield from re.findall(r"`(val-aux/\w+)`", PAGE)


def names_in(tables):
    for name in re.findall("`(.*?)`", " ".join(re.findall(r"^\| (.*?) \|", tables, re.M))):
        choices = [part.split(",") for part in re.split("[{}]", name)]
        yield from map("".join, itertools.product(*choices))


def section(title):
    return PAGE.partition(f"### {title}")[2].partition("\n#")[0]


EPISODE_METRICS = set(names_in(section("Episodes")))


def undocumented(run):
    def general(name):
        name = re.sub(r"^val-\w+/toy/\w+/", "", re.sub("^reward/.+/", "reward/<part>/", name))
        name = name.replace("rollout_rs_token_k2_", "rollout_rs_<option>_")
        return re.sub(r"@\d+", "@k", re.sub(r"@\d+$", "@N", name))

    logged = {general(name) for step in run.metrics for name in step}
    return sorted(logged - {"step", *names_on_the_page()})


def test_the_page_has_every_metric_and_no_other(train):
    run = train.validated(
        *("algorithm.adv_estimator=gae", "algorithm.use_kl_in_reward=true", "A.use_kl_loss=true"),
        *("algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=seq_reward"),
        *("algorithm.rollout_correction.rollout_is=token", "FN.name=detailed", "reward.on_failure=skip"),
        *("R.val_kwargs.n=2", "trainer.test_freq=2", "trainer.save_freq=2", "A.entropy_coeff=0.01"),
        "algorithm.rollout_correction={rollout_rs:token_k2,rollout_rs_threshold:1}",
        "A.fsdp_config.dtype=float16",
    )
    assert undocumented(run) == []
    last = run.metrics[-1]
    never_logged = {name for name in names_on_the_page() if not re.search("[<@]", name)} - set(last)
    # A GPU's, and those that the tests of experts, images, rules, scheduling, restarts, episodes and teachers
    # check.
    others = (
        "perf/max_memory_allocated_gb perf/max_memory_reserved_gb perf/experts_per_rank "
        "timing_s/encode_images reward/rule_exhausted/mean rollout/recomputed_tokens timing_s/teacher "
        "timing_s/wait perf/restarts/workers perf/restarts/engines perf/restarts/reward_models"
    )
    assert never_logged == set(others.split()) | EPISODE_METRICS
    assert 0 < last["perf/mfu/actor"] < 1 and 0 < last["perf/mfu/critic"] < 1


def test_the_page_has_every_metric_of_distillation_and_no_other(train, model_folder):
    teacher = ["distillation.enabled=true"]
    teacher += [f"distillation.teacher_models.teacher_model.model_path={model_folder()}"]
    logged, prefix = set(), "actor/distillation/"
    for loss in ("loss_mode:k1,use_policy_gradient:true", "loss_mode:forward_kl_topk,topk:4"):
        run = train(*teacher, f"distillation.distillation_loss={{{loss}}}", "trainer.total_training_steps=1")
        assert run.metrics[0]["timing_s/teacher"] > 0
        logged |= set(undocumented(run))
    assert logged == {prefix + name for name in names_in(section("Distillation"))}


@pytest.mark.parametrize("save_freq", [2, 10])
def test_a_step_is_saved_before_its_failed_validation_stops_the_run(train, tmp_path, save_freq):
    (tmp_path / "picky.py").write_text(
        "import os\ndef compute_score(solution_str, extra_info, **_):\n"
        "    assert extra_info['index'] < 20 or os.path.exists('mended')\n"
        "    return sum(map(ord, solution_str)) % 7\n"
    )
    options = [f"data.val_files={write_rows('val.jsonl', [chat_row(20)])}", "FN.path=picky.py"]
    options += ["trainer.val_before_train=false", "trainer.test_freq=2", f"trainer.save_freq={save_freq}"]
    options += ["trainer.total_training_steps=3"]
    failed = train.attempt(*options)
    assert failed.status == 1 and "AssertionError" in failed.err
    assert checkpoints.steps_in(failed.folder) == [2] and failed.series("step") == [1, 2]
    (tmp_path / "mended").touch()
    resumed = train(*options, folder=failed.folder)
    assert resumed.series("step") == [1, 2, 3] and len(resumed.series("val-core/toy/acc/mean@1")) == 2
    assert resumed.weights.equal(train(*options).weights)
