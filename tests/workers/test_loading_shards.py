"""What each of several workers does before the model is cut."""

import json
import re
from pathlib import Path

import pytest
import torch

from tests.obvious import flat, plain_model
from tests.tiny import save_tiny_model
from workers.errors import WorkerError
from workers.hybrid import HybridWorker
from workers.sharding import load_unconverted


def test_the_weights_stay_a_mapping_of_their_file_in_its_precision(tmp_path):
    save_tiny_model(tmp_path)
    expected = flat(plain_model(tmp_path).parameters())
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    policy = load_unconverted(str(tmp_path), torch.float32, False)
    assert torch.equal(flat(policy.parameters()), expected)

    spans = re.findall(
        rf"^(\w+)-(\w+) .*{re.escape(str(tmp_path))}/model", Path("/proc/self/maps").read_text(), re.M
    )
    for weight in policy.parameters():
        assert any(int(start, 16) <= weight.data_ptr() < int(end, 16) for start, end in spans)


def test_a_run_folder_that_a_worker_cannot_see_is_refused(tmp_path):
    with pytest.raises(WorkerError, match="all nodes share"):
        HybridWorker.require_file(None, tmp_path / "made on another node")
