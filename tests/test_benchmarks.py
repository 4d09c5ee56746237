"""The benchmark programs, on tiny models. No test depends on how fast anything is."""

import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import warnings
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from benchmarks import (
    ablation,
    adapter_sync,
    dataflow,
    decode,
    driver,
    episode_update,
    gpu_check,
    growth,
    hybrid_update,
    step_time,
)
from benchmarks.gpu import tasks
from benchmarks.gpu.exactness import Checks
from benchmarks.gpu.marks import marks_of
from benchmarks.gpu.models import Bench
from benchmarks.gpu.syncs import host_syncs
from benchmarks.support.measuring import ROOT, in_fresh_process, peak_gib, replaced
from benchmarks.support.techniques import ROWS, Technique
from benchmarks.support.timed_runs import Run, Step
from benchmarks.support.word_problems import chat_length, prompts_of
from benchmarks.support.workloads import Workload, random_model, reduced_model
from tests.obvious import plain_model
from tests.tiny import tiny_tokenizer
from trainer.config.keys import defaults
from workers.model import attention, flops, sharing
from workers.model.files.loading import load_meta_model
from workers.model.flops import Costs
from workers.model.layers import head
from workers.model.mixing import hooks, recurrent
from workers.packing import GroupShape
from workers.rollout.torch_engine import decoder

SMALL = Workload(2, 3, 12, 5, kl_coef=0.001)
# The libraries of Cohort and its tests that neither torch nor transformers brings, but for PIL and psutil.
ABSENT = (
    "ray vllm wandb hydra omegaconf pytest peft datasets pyarrow pydantic tensorboard jsonschema trl psutil"
)
# A new process runs this file's top level again, so it holds for the one that does the work too.
GPU_CHECK = """
import socket, sys
sys.modules.update(dict.fromkeys({absent!r}.split()))
socket.socket.connect = socket.getaddrinfo = None
{planted}
if __name__ == "__main__":
    from benchmarks.gpu_check import main
    sys.exit(main())
"""
# One check that fails, one whose process dies, and one that raises.
FAULTS = """
if __name__ != "__main__":
    import os
    from benchmarks.gpu.exactness import Checks
    from workers.model.layers import head
    backward = head._ChunkedHead.backward
    head._ChunkedHead.backward = staticmethod(lambda ctx, chosen, entropy: backward(ctx, 2 * chosen, entropy))
    Checks.splitting = lambda self: os._exit(1)
    Checks.graphs = lambda self: 1 / 0
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2, initializer_range=0.2)


def last_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def run_gpu_check(folder, *arguments, planted=""):
    (script := folder / "check.py").write_text(GPU_CHECK.format(absent=ABSENT, planted=planted))
    command = [
        sys.executable,
        script,
        "--device",
        "cpu",
        "--tiny",
        "--output",
        folder / "out.json",
        *arguments,
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert (folder / "out.json").exists(), done.stderr
    return done, json.loads((folder / "out.json").read_text())


def statuses(part):
    return {name: result["status"] for name, result in part.items()}


def test_every_name_that_a_benchmark_holds_as_text_exists():
    """mypy sees neither a patch's target nor the imports of an embedded script."""
    source = "".join(file.read_text() for file in (ROOT / "benchmarks").rglob("*.py"))
    names = set(re.findall(r'"((?:benchmarks|trainer|workers|torch)\.[\w.]+)"', source)) - defaults().keys()
    for script in re.findall(r'= """(.*?)"""', source, re.DOTALL):
        names.update(map(".".join, re.findall(r"from ([\w.]+) import (\w+)", script)))
    assert {"workers.native.library.kernels", "workers.runtime.usage.usage_of"} <= names
    for name in names:
        pkgutil.resolve_name(name)


def test_gpu_check_needs_only_torch_and_transformers(tmp_path):
    done, report = run_gpu_check(tmp_path, "--no-compile")
    assert done.returncode == 0, done.stdout
    assert list(statuses(report["exactness"]).values()) == (["passed"] * 5 + ["does not apply"] * 3) * 7
    assert set(statuses(report["training"]).values()) == {"skipped"}
    assert report["skipped"]["training/fsdp"].startswith("not installed: hydra")
    speed = report["speed"]
    assert speed["trl"]["status"] == "does not apply"
    for other in ("without_sharing", "transformers"):
        assert speed[other]["gradient_norm"] == pytest.approx(speed["cohort"]["gradient_norm"], rel=0.02)
    assert report["marks"]["step"]["value"] == speed["transformers"]["step_s"] / speed["cohort"]["step_s"]


@pytest.mark.stack
def test_a_failing_check_hides_no_other(tmp_path):
    done, report = run_gpu_check(tmp_path, "--families", "llama", "--no-compile", "--profile", planted=FAULTS)
    assert done.returncode == 1
    assert list(statuses(report["exactness"]).values()) == [
        *("passed", "passed", "FAILED", "ERROR", "passed", "ERROR"),
        *("does not apply", "does not apply"),
    ]
    assert "Not passed: llama/gradient, llama/splitting, llama/graphs" in done.stdout
    assert report["speed"]["profile"]["update_kernels"][0] in done.stdout


@pytest.mark.stack
def test_gpu_check_keeps_its_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(gpu_check, "_CHECK_SECONDS", (1000, 1000))
    monkeypatch.setattr(gpu_check, "_SPEED_SECONDS", {"cohort": (0, 0.001)})
    monkeypatch.setattr(gpu_check, "_CASE_SECONDS", {"torch": (0, 0.001)})
    output = tmp_path / "out.json"
    arguments = ["--device", "cpu", "--tiny", "--cases", "lora", "--seconds", "570", "--output", str(output)]
    assert gpu_check.main(arguments) == 1
    report = json.loads(output.read_text())
    assert set(statuses(report["exactness"]).values()) == {"out of time"}
    assert report["speed"]["cohort"]["reason"] == report["training"]["lora"]["reason"] == "it was stopped"
    assert set(statuses(report["marks"]).values()) == {"not measured"}


def _without(field):
    layer = hooks.Layer
    return hooks, "Layer", lambda *values, **named: replace(layer(*values, **named), **{field: None})


def _hotter_engine():
    choose = decoder.choose_tokens
    return decoder, "choose_tokens", lambda logits, *rest: choose(logits * 0.9, *rest)


def _lost_prompt_gradient():
    call = attention.PackedAttention.__call__
    return attention.PackedAttention, "__call__", lambda *args: call(*args[:3], args[3].detach(), args[4])


def _lost_prompt_state():
    call = recurrent.PackedRecurrence.__call__

    def forgetful(self, scan, inputs):
        return call(self, replace(scan, run=lambda tokens, _: scan.run(tokens, None)), inputs)

    return recurrent.PackedRecurrence, "__call__", forgetful


def _hotter_head():
    linear = head.linear
    return head, "linear", lambda *values: linear(*values).mul_(0.95)


@pytest.mark.parametrize(
    ("family", "check", "fault"),
    [
        ("mistral", "logprobs", lambda: _without("window")),
        ("gemma2", "logprobs", lambda: _without("softcap")),
        ("llama", "entropy", _hotter_head),
        ("llama", "gradient", _lost_prompt_gradient),
        ("qwen3_5_text", "logprobs", _lost_prompt_state),
        ("qwen3", "sampler", _hotter_engine),
    ],
)
def test_exactness_checks_see_a_planted_fault(monkeypatch, family, check, fault):
    monkeypatch.setattr(tasks, "_held", {})
    # The trial at start would find some of these faults first.
    Checks(Bench(torch.device("cpu"), True), family)
    monkeypatch.setattr(*fault())
    assert tasks.perform("cpu", True, family, check)["status"] == "FAILED"


def test_exactness_checks_do_not_pass_on_the_unpacked_fallback(monkeypatch):
    monkeypatch.setattr(tasks, "_held", {})
    monkeypatch.setattr(sharing, "_known", {})
    monkeypatch.setattr(*_without("window"))
    result = tasks.perform("cpu", True, "mistral", "logprobs")
    assert result["status"] == "ERROR" and "does not share the prompt" in result["reason"]


def test_syncs_are_listed_by_line(device):
    with host_syncs(device) as (watch, lines):
        value = torch.ones(1, device=device)
        watch(True)
        warnings.warn("something else", stacklevel=1)
        if device.type == "cuda":
            value.item()
        else:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    assert [line.rpartition(":")[0] for line in lines] == [__file__]


def test_marks_compare_like_with_like():
    speed = {
        "cohort": {"update_s": 2.0, "step_s": 6.0, "share_of_peak": 0.3, "gradient_checkpointing": False},
        "compiled": {"update_s": 1.0, "step_s": 5.0, "share_of_peak": 0.6},
        "without_sharing": {"update_s": 4.0, "gradient_checkpointing": False},
        "trl": {"status": "ERROR"},
        "transformers": {"step_s": 15.0},
    }
    marks = [(mark["value"], mark["status"]) for mark in marks_of(speed).values()]
    assert marks == [(2.0, "NOT MET"), (0.6, "met"), (3.0, "has no mark")]
    for share, status in ((0.34, "NOT MET"), (0.35, "met")):
        speed["compiled"]["share_of_peak"] = share
        assert marks_of(speed)["share_of_peak"]["status"] == status
    speed["without_sharing"]["gradient_checkpointing"] = True
    assert marks_of(speed)["sharing"]["status"] == "not measured"


def test_every_technique_can_be_turned_off_with_the_same_result(model):
    names = [name for name, technique in ROWS.items() if not technique.at_load]
    rows = ablation.ablate(model, SMALL, names, 1)["without"]
    assert {name: row.get("same") for name, row in rows.items()} == dict.fromkeys(names, True)


def test_ablation_notices_a_changed_result_and_an_unused_patch(model, monkeypatch):
    off = {
        "wrong": lambda: replaced(
            "workers.model.layers.head.linear", lambda hidden, weight: hidden @ weight.T * 0.99
        ),
        "idle": lambda: replaced("workers.placement.worker.start_vllm", nullcontext),
    }
    for name, patch in off.items():
        monkeypatch.setitem(ROWS, name, Technique(name, "other", ("passes",), patch))
    rows = ablation.ablate(model, SMALL, list(off), 1)["without"]
    assert rows["wrong"]["same"] is False
    assert rows["idle"] == {"not_measured": "workers.placement.worker.start_vllm was never called"}


@pytest.mark.stack
def test_ablation_of_what_acts_at_load(model, capsys):
    assert ablation.main(["malloc", "kernels", "--model", model, "--workload", "lora", "--repeats", "1"]) == 0
    assert [row["same"] for row in last_json(capsys)["without"].values()] == [True, True]


def test_the_hybrid_update_compares_gradients_of_both_paths(model_folder, monkeypatch, capsys):
    monkeypatch.setattr(hybrid_update, "in_fresh_process", lambda function, *arguments: function(*arguments))
    assert hybrid_update.compare(model_folder("qwen3_5_text"), SMALL, 1) == 0
    monkeypatch.setattr(*_lost_prompt_state())
    assert hybrid_update.compare(model_folder("qwen3_5_text"), SMALL, 1) == 1
    assert capsys.readouterr().out.count("times as fast") == 2


def test_the_episode_update_compares_gradients_of_trees_and_single_calls(model, monkeypatch, capsys):
    sizes = episode_update.Sizes(2, 3, 9, 4, 2)
    assert episode_update.compare(model, sizes) == 0
    assert capsys.readouterr().out.count("times as fast") == 2
    monkeypatch.setattr(attention.PackedAttention, "_table", property(_without_prefixes))
    assert episode_update.compare(model, sizes) == 1


def _without_prefixes(packed):
    return attention.segment_table([(tokens, range(0)) for tokens, _ in packed._gathered[0]])


def test_the_reduced_model_keeps_the_heads_share(tmp_path):
    costs = flops.costs_of(load_meta_model(reduced_model(tmp_path, 1), False))
    assert costs.head / costs.layers == pytest.approx(49152 * 576 / 106_168_320, rel=0.02)


def test_a_process_has_a_peak_of_its_own():
    assert 0 < in_fresh_process(peak_gib) < 0.1 < peak_gib()


def test_prompts_have_their_length_and_end_with_a_question():
    tokenizer = tiny_tokenizer()
    prompts = prompts_of(tokenizer, 6, 400)
    assert len(set(prompts)) == 6
    assert all(385 <= chat_length(tokenizer, text) <= 400 and text.endswith("?") for text in prompts)


def test_a_step_is_one_update_and_the_next_sampling():
    def step(seconds, length, scores):
        return Step({"gen": seconds, "update_actor": 10 * seconds}, [length] * 2, scores, seconds)

    steps = [step(1, 3, [0, 1]), step(2, 4, [0, 1]), step(3, 5, [1, 1]), step(4, 6, [0, 1])]
    run = Run(steps, [5, 100, 123, 157], 0, 0)
    assert (run.step_s, run.phase_s("gen"), run.phase_s("update_actor")) == (28.5, 3.5, 25)

    costs, work = Costs(7, 0, 5, 3, {None: 1}), Workload(1, 2, 10, 6)
    four, five, six = (flops.forward(costs, [GroupShape(10, [size] * 2)]) for size in (4, 5, 6))
    # A backward pass is two forward ones. The third step's equal scores need none, unless there is a KL loss.
    assert step_time.necessary_operations(costs, work, run, [10] * 4) == (3 * four + five + five + six) / 2
    with_kl = step_time.necessary_operations(costs, replace(work, kl_coef=0.1), run, [10] * 4)
    assert with_kl == (4 * four + 4 * five + five + six) / 2


@pytest.mark.stack
def test_step_time_runs_the_trainer(model, capsys):
    assert step_time.main(["chat", "--model", model, "--steps", "3"]) == 0
    ours = last_json(capsys)["cohort"]
    costs = flops.costs_of(load_meta_model(model, False))
    # Sampling, the reference, and three for training.
    assert ours["necessary_tflop"] * 1e12 == pytest.approx(
        5 * flops.forward(costs, [GroupShape(256, [64] * 8)] * 2)
    )
    assert ours["response_tokens"] == 64
    assert min(ours[name] for name in ("gen_s", "ref_s", "update_actor_s", "start_up_s", "peak_gib")) > 0


@pytest.mark.stack
def test_step_time_gives_both_trainers_the_same_distillation(model, capsys):
    arguments = ["--model", model, "--teacher", model, "--trl-python", sys.executable]
    assert step_time.main(["chat", "--steps", "3", *arguments]) == 0
    result = last_json(capsys)
    assert result["cohort"]["necessary_tflop"] == pytest.approx(result["trl"]["necessary_tflop"])
    assert result["cohort"]["teacher_s"] > 0 == result["cohort"]["ref_s"]


@pytest.mark.stack
def test_growth_gives_each_point_its_own_peak(model, capsys):
    assert growth.main(["--model", model, "--sizes", "n", "--factors", "10"]) == 0
    usual, grown = last_json(capsys).values()
    assert (usual["tokens"], grown["tokens"]) == (5120, 51200)
    assert grown["peak_gib"] > usual["peak_gib"]


@pytest.mark.stack
def test_decode_times_both_kinds_of_batch(model, capsys):
    assert (
        decode.main(["--model", model, "--engines", "torch", "--threads", "1", "--response-tokens", "8"]) == 0
    )
    speeds = last_json(capsys)["torch"]
    assert len(speeds) == 2
    for case in speeds.values():
        seconds = case["prefill_s"] + 32 * 7 / case["decoding_tokens_per_s"]
        assert case["overall_tokens_per_s"] == pytest.approx(32 * 8 / seconds)


@pytest.mark.stack
def test_driver_times_the_same_step_in_another_checkout(tmp_path, capsys):
    for package in ("trainer", "conf"):
        shutil.copytree(ROOT / package, tmp_path / package)
    threads = torch.get_num_threads()
    assert driver.main(["--against", str(tmp_path), "--prompts=16", "--workers=1", "--steps=2"]) == 0
    torch.set_num_threads(threads)
    theirs, ours = last_json(capsys).values()
    assert tmp_path.samefile(theirs["code"]) and ROOT.samefile(ours["code"])
    assert theirs["tokens"] == ours["tokens"] == [pytest.approx(16 * 16 * 1200, rel=0.15)]
    assert ours["The whole step"] > ours["Updates"] > 0


def test_adapter_sync_counts_the_bytes_of_both_ways(model, capsys):
    assert adapter_sync.main(["--model", model, "--rank", "1", "--repeats", "1"]) == 0
    merged, adapter = (way["MB sent"] * 1e6 for way in last_json(capsys).values())
    assert merged == pytest.approx(2 * load_meta_model(model, False).num_parameters(), rel=0.02)
    assert 0 < adapter < merged / 10


@pytest.mark.parametrize(
    ("program", "arguments", "message"),
    [
        (driver, ["--against", "no/such/folder"], "must name a checkout"),
        (ablation, ["nothing"], "there is no row nothing"),
        (step_time, ["chat", "--tune-trl"], "--trl-python must name"),
        (step_time, ["chat", "--steps", "2"], "must be 3 or more"),
        (gpu_check, ["--output", "out.json", "--device", "cpu"], "needs --tiny"),
        (gpu_check, ["--output", "out.json", "--wheels", "no/such/folder"], "a folder with wheels"),
        (gpu_check, ["--output", "no/such/folder.json"], "in a folder that exists"),
    ],
)
def test_bad_arguments_are_refused(capsys, program, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        program.main(arguments)
    assert message in capsys.readouterr().err


def test_the_counting_model_has_long_tailed_response_lengths(tmp_path):
    model = plain_model(dataflow.counting_model(tmp_path, median=20, sigma=1, limit=256))
    counts = list(range(256, 512))
    chances = model(torch.tensor([[*range(1, 13), *counts[:-1]]])).logits[0, 11:].softmax(-1)
    goes_on = chances[range(256), counts]
    torch.testing.assert_close(goes_on + chances[:, 0], torch.ones(256))
    # The share of responses with more than 1, 2, ... tokens.
    longer = goes_on.cumprod(0)
    median = int((longer > 0.5).sum()) + 1
    assert 15 <= median <= 30 and longer[4 * median] > 0.05
