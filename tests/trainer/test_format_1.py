"""Run folders of format version 1 open whole.

Commit a62685b wrote `tests/format_1/`, from within that folder: each command of `commands.json` with
`trainer.total_training_steps=2`, and with 4 for the `-unbroken` metrics. Never write those files again.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.cases import ROOT
from tests.obvious import flat, plain_model
from tests.reports import content_of, groups_in, make_report
from tests.runs import Run, read_lines
from trainer import export
from trainer.main_ppo import main
from trainer.store import checkpoints

pytestmark = pytest.mark.parametrize("name", ["ppo", "lora"])


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format_1", tmp_path / "stored"))


def train(name, steps):
    return main(
        [*json.loads(Path("commands.json").read_text())[name], f"trainer.total_training_steps={steps}"]
    )


def test_a_run_resumes_as_that_version_would_have_gone_on(name, capsys):
    assert Path(name, "global_step_2", {"ppo": checkpoints.CRITIC, "lora": checkpoints.BUFFER}[name]).exists()
    assert train(name, 2) == 0 and "Nothing to do" in capsys.readouterr().out
    assert train(name, 4) == 0
    printed = capsys.readouterr()
    changed = re.findall(r"Changed since the checkpoint, and applied: (\S+):", printed.err)
    new_defaults = {"actor_rollout_ref.actor.fsdp_config.fsdp_size", "trainer.overlap_stages"}
    assert set(changed) == {"trainer.total_training_steps", *new_defaults}
    assert "Resuming after step 2" in printed.out
    resumed = Run(0, "", "", Path(name))
    assert resumed.saved_steps == [2, 4]
    for ours, theirs in zip(resumed.metrics, read_lines(f"{name}-unbroken.jsonl"), strict=True):
        results = {key: value for key, value in theirs.items() if not key.startswith(("timing_s/", "perf/"))}
        assert {key: ours[key] for key in results} == pytest.approx(results, rel=1e-3, abs=2e-5)


def test_a_checkpoint_exports_as_that_versions_final_model(name):
    moved_base = ["--base-model", "model"] if name == "lora" else []
    assert export.main([f"{name}/global_step_2", "out", *moved_base]) == 0
    exported, final, start = (
        flat(plain_model(f).parameters()) for f in ("out", f"{name}/final_model", "model")
    )
    torch.testing.assert_close(exported, final, rtol=0, atol=1e-7)
    assert (exported - start).abs().max() > 1e-5


def test_a_run_is_reported_with_its_responses(name, tmp_path):
    page = make_report(tmp_path, name)
    scores = Run(0, "", "", Path(name)).series("critic/score/mean")
    assert len(scores) == 2 and all(f"{score:.4f}"[:5] in json.dumps(content_of(page)) for score in scores)
    assert len(groups_in(page)) == 8
