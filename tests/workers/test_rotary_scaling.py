"""LongRoPE and dynamic NTK: one length decides for all of a run's sequences, in the actor and the engines."""

import copy

import pytest
import torch

from tests.engine_probe import generate
from tests.obvious import flat, plain_model, plain_scores, random_groups
from tests.tiny import FAMILIES, save_tiny_model
from tests.workers.test_model_folders import CLASSIFIER, check_reward_model, configure
from trainer.base.errors import UserError
from trainer.rollout.groups import GroupRequest
from trainer.setup.model_checks import check_positions
from workers.model.policy import Policy
from workers.packing import TokenBudget
from workers.records import Batch
from workers.requests import SamplingParams
from workers.rollout.torch_engine.engine import EngineLimits, TorchEngine
from workers.settings import HeadSettings

CPU, HEAD = torch.device("cpu"), HeadSettings(temperature=1.0, chunk_size=64)
SWITCH, LONGEST = 12, 24


def longrope(pairs=4, **more):
    factors = {"short_factor": [1.0, 1.1] * (pairs // 2), "long_factor": [2.0, 5.0] * (pairs // 2)}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": SWITCH}
    return {"rope_parameters": rope | factors | more, "original_max_position_embeddings": SWITCH}


DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
SCALED = {
    "phi3": {"model_type": "phi3", **longrope()},
    "phi3-partial": {"model_type": "phi3", **longrope(2, partial_rotary_factor=0.5)},
    "llama-longrope": longrope(),
    "phimoe": {"model_type": "phimoe", "num_local_experts": 4, **longrope(short_mscale=1.1, long_mscale=1.3)},
    "llama-dynamic": {"rope_parameters": DYNAMIC, "max_position_embeddings": SWITCH},
    "plain-dynamic": {
        "model_type": "gpt_neox_japanese",
        "rope_parameters": DYNAMIC,
        "max_position_embeddings": SWITCH,
    },
    "gemma3-dynamic": {
        **FAMILIES["gemma3"],
        "rope_parameters": {"full_attention": DYNAMIC, "sliding_attention": {"rope_type": "default"}},
        "max_position_embeddings": SWITCH,
    },
}


@pytest.fixture(scope="module", params=SCALED)
def folder(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), **copy.deepcopy(SCALED[request.param]))


def policy_for(folder, longest):
    return Policy.load(folder, torch.float32, CPU, False).for_sequences_of(longest)


def scores(policy, groups):
    return policy.score(Batch.of(groups), TokenBudget(), HEAD).logprobs


def assert_agree(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_engine_and_actor_agree_on_responses_that_cross_the_length(folder):
    actor = policy_for(folder, LONGEST)
    engine = TorchEngine(actor.with_weights(actor.parameters()), frozenset(), EngineLimits(3, 64, 2**30))
    engine.load_weights(actor.model.named_parameters(), 0)
    requests = [GroupRequest(list(range(5, 5 + length)), (length,)) for length in (2, 8, 14)]
    groups = generate(engine, requests, SamplingParams(2, 10))
    assert_agree(Batch.of(groups).rollout_logprobs, scores(actor, groups))


def test_a_score_depends_on_no_other_sequence_and_no_later_token(folder):
    actor, (short, long) = policy_for(folder, LONGEST), random_groups([(4, [5]), (4, [20])])
    long.prompt_ids[:], long.responses[0].token_ids[:5] = short.prompt_ids, short.responses[0].token_ids
    alone, together = scores(actor, [short]), scores(actor, [short, long])
    for again in (together[:5], together[5:10], scores(actor, [short])):
        assert_agree(again, alone)


@pytest.mark.parametrize("longest", [SWITCH, SWITCH + 1, LONGEST])
def test_the_longest_sequence_scores_as_in_transformers_and_the_config_is_kept(folder, longest):
    (group,), model = random_groups([(4, [longest - 4])]), plain_model(folder)
    if model.config.model_type == "phimoe" and longest > SWITCH:
        # transformers leaves out its long factors, which vLLM and the model's own code use.
        model.config.rope_parameters["short_factor"] = model.config.rope_parameters["long_factor"]
    expected, _ = plain_scores(model, group.prompt_ids, group.responses[0].token_ids)
    actor = policy_for(folder, longest)
    assert_agree(scores(actor, [group]), flat([expected]))
    assert actor.model.config.rope_parameters == plain_model(folder).config.rope_parameters


def test_the_plan_says_when_all_sequences_get_the_long_positions(folder):
    assert check_positions(folder, False, SWITCH) == []
    assert "even the short ones" in check_positions(folder, False, SWITCH + 1)[0]


def test_a_reward_model_on_vllm_must_keep_to_the_short_factors(tmp_path):
    save_tiny_model(tmp_path, **SCALED["phi3"], **CLASSIFIER)
    assert check_reward_model(tmp_path) == check_reward_model(tmp_path, "vllm", max_model_len=SWITCH) == []
    with pytest.raises(UserError, match=f"max_length={SWITCH}"):
        check_reward_model(tmp_path, "vllm", max_model_len=SWITCH + 1)


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding


class OwnConfig(LlamaConfig):
    model_type = "own_positions"


class OwnRotary(LlamaRotaryEmbedding):
    pass


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.rotary_emb = OwnRotary(config)
"""


def test_a_model_with_positions_of_its_own_must_keep_within_the_length(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = save_tiny_model(tmp_path / "model", **longrope())
    expected = flat(plain_model(folder).parameters())
    (tmp_path / "model/own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    configure(folder, model_type="own_positions", auto_map=classes, tie_word_embeddings=True)
    model = Policy.load(folder, torch.float32, CPU, True).model
    assert model._auto_class and torch.equal(flat(model.parameters()), expected)
    assert check_positions(folder, True, SWITCH) == []
    with pytest.raises(UserError, match=f"after {SWITCH} tokens"):
        check_positions(folder, True, SWITCH + 1)
