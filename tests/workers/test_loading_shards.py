"""What each of several workers does before the model is cut."""

import json
import re
from pathlib import Path

import pytest
import torch

from tests.obvious import flat, plain_model
from tests.tiny import save_tiny_model
from workers.errors import WorkerError
from workers.model.files.mapping import read_weights
from workers.model.files.state import fingerprint
from workers.model.layers.experts import expert_modules
from workers.placement.worker import ModelWorker
from workers.training.sharding import load_unconverted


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


@pytest.mark.parametrize("family", ["mixtral", "olmoe", "qwen3_moe"])
def test_experts_are_joined_only_when_their_layer_is_asked_for(tmp_path, model_folder, family):
    model = plain_model(model_folder(family))
    model.generation_config.top_k = model.generation_config.do_sample = True
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    policy = load_unconverted(str(tmp_path), torch.float32, False)
    modules = expert_modules(policy)
    assert modules and all(module.unread.keys() == {"gate_up_proj", "down_proj"} for module in modules)
    assert policy.model.generation_config.do_sample and policy.model.name_or_path == str(tmp_path)
    assert fingerprint(policy.model) == fingerprint(model)
    for module in modules:
        read_weights(module)
    assert torch.equal(flat(policy.parameters()), flat(model.parameters()))


def test_a_run_folder_that_a_worker_cannot_see_is_refused(tmp_path):
    with pytest.raises(WorkerError, match="all nodes share"):
        ModelWorker.require_file(None, tmp_path / "made on another node")
