"""vLLM builds the model that the actor has, where its own reading of the folder would give another."""

import pytest
import torch

from tests.engine_probe import EngineProbe, generate
from tests.local_vllm import VLLM_SHAPE
from tests.tiny import VOCABULARY, save_tiny_model
from tests.workers.test_model_folders import as_hub_cache, configure
from tests.workers.test_rotary_scaling import (
    LONGEST,
    SWITCH,
    assert_agree,
    longrope,
    policy_for,
    scores,
)
from trainer.rollout.groups import GroupRequest
from workers.placement.engine_pool import EnginePool
from workers.placement.layout import Cluster, Devices
from workers.records import Batch
from workers.requests import SamplingParams
from workers.settings import EngineSettings

pytestmark = pytest.mark.stack


@pytest.mark.parametrize("longest", [SWITCH, LONGEST])
def test_longrope_and_a_config_that_is_out_of_date(vllm_cluster, tmp_path, longest):
    from workers.placement.ray_actors import reserve

    rope = longrope(VLLM_SHAPE["head_dim"] // 2, attention_factor=1.1)
    folder = save_tiny_model(tmp_path, "phi3", vocab_size=VOCABULARY + 3, **rope, **VLLM_SHAPE)
    actor = policy_for(folder, longest)
    configure(folder, tie_word_embeddings=True, vocab_size=VOCABULARY, architectures=["FSDPPhi3ForCausalLM"])
    as_hub_cache(tmp_path)
    options = {"enforce_eager": True, "max_model_len": 200}
    settings = EngineSettings("vllm", "rollout", torch.float32, 7, 8192, 0.2, True, 1, options, longest)
    requests = [GroupRequest(list(range(5, 5 + length)), (length,)) for length in (2, longest - 8)]
    devices = Devices(1, 1, "trainer")
    with reserve(Cluster(devices, None, "auto", {}, 60, 120, 600), [devices], on_gpu=False) as start_group:
        engine = start_group(devices).add(EngineProbe, (folder, settings, frozenset()))
        weights = [(name, weight.detach()) for name, weight in actor.model.named_parameters()]
        engine.everywhere("engine.load_weights", weights, 0)
        groups = generate(EnginePool([engine]), requests, SamplingParams(2, 8))
    assert_agree(Batch.of(groups).rollout_logprobs, scores(actor, groups))
