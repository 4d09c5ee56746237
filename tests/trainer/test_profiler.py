"""verl's profiler keys give traces of the steps, stages and ranks that they name."""

import gzip
import json
from collections import Counter

import pytest
import torch

from workers.runtime.profiling import Profiler
from workers.settings import Profiling, TraceSettings, UpdateSchedule


def traces(folder):
    """By the start of each file's name, how often each event occurs in it."""
    return {
        file.name.partition("_rank")[0]: Counter(
            event["name"] for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
        )
        for file in sorted(folder.glob("*"))
    }


def test_a_run_records_the_chosen_step_and_learns_the_same(shared_run, train):
    keys = ["A.profiler.enable=true", "R.profiler.enable=true", "global_profiler.tool=torch"]
    run = train(*keys, "global_profiler.steps=[2]")
    found = traces(run.folder / "profile")
    assert list(found) == ["step2_0_rollout", "step2_1_training"]
    assert found["step2_1_training"]["update_actor"] == 1 and found["step2_1_training"]["aten::_fused_adamw_"]
    assert found["step2_0_rollout"]["aten::embedding"] and not found["step2_0_rollout"]["update_actor"]
    assert run.results == shared_run().results


@pytest.mark.parametrize(
    ("trace", "expected"),
    [
        (TraceSettings([1], []), {}),
        (TraceSettings(None, []), {"step1_0_training": (1, 5)}),
        (TraceSettings(None, [], False, UpdateSchedule(2)), {"step1_0_training": (1, 2)}),
        (
            TraceSettings([0], ["shapes"], True),
            {"step1_0_score_actor": (1, 0), "step1_1_update_actor": (0, 5)},
        ),
        (
            TraceSettings([0], [], True, UpdateSchedule(1, skip_first=1, idle=1, repeat=0)),
            {"step1_0_score_actor": (1, 0), "step1_1_update_actor": (0, 1), "step1_2_update_actor": (0, 1)},
        ),
    ],
)
def test_ranks_stages_and_schedules(tmp_path, trace, expected):
    profiler = Profiler(Profiling([1], str(tmp_path), trace, None), 0, torch.device("cpu"))
    for step in (1, 2):
        profiler.begin_step(step)
        for stage in ["rollout", "score_actor", *["update_actor"] * 5]:
            with profiler.stage(stage):
                torch.ones(2)
    found = {name: (seen["score_actor"], seen["update_actor"]) for name, seen in traces(tmp_path).items()}
    assert found == expected


def test_a_rank_that_the_run_lacks_is_refused(train, no_weights):
    keys = "A.profiler.enable=true", "A.profiler.ranks=[1]", "global_profiler.steps=[1]"
    assert "the last rank is 0" in train.refused(*keys)
