"""What every rollout engine promises: T1, T3, T5, T6, W1, W2 and W3."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import GenerationConfig

from tests.engine_probe import EngineProbe, changed_model
from tests.local_vllm import VLLM_SHAPE
from tests.obvious import flat, plain_scores, random_groups
from tests.stops import assert_stops
from tests.tiny import VOCABULARY, save_tiny_model
from workers.placement.layout import Cluster, Devices
from workers.ranks import Ranks
from workers.rollout.engine import Request, SamplingParams
from workers.settings import EngineSettings

# So many that a random model ends its responses at varied lengths. The tokenizer's own is not among them.
END_IDS = frozenset(range(3, VOCABULARY, 12))
# One prompt is long enough for vLLM's prefix cache to hold a block of it.
REQUESTS = [
    Request(group.prompt_ids, (1, 0, index))
    for index, group in enumerate(random_groups([(length, []) for length in (9, 1, 150, 14)]))
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True, **VLLM_SHAPE)
    opinions = {"repetition_penalty": 5.0, "temperature": 0.1, "top_k": 2, "max_new_tokens": 2}
    GenerationConfig(do_sample=True, **opinions).save_pretrained(folder)
    return folder


@pytest.fixture(
    scope="module",
    params=[("torch", 1), *(pytest.param(("vllm", size), marks=pytest.mark.stack) for size in (1, 2))],
    ids=lambda param: "-".join(map(str, param)),
)
def call(request, folder):
    name, size = request.param
    options = {"enforce_eager": True, "max_model_len": 200}
    arguments = (
        folder,
        EngineSettings(name, "rollout", torch.float32, 7, 8192, 0.2, True, size, options),
        END_IDS,
    )
    if name == "torch":
        probe = EngineProbe(arguments, Ranks())
        yield lambda method, *values: getattr(probe, method)(*values)
        return
    request.getfixturevalue("cluster")
    from workers.placement.ray_actors import reserve

    devices = Devices(1, size, "trainer")
    with reserve(Cluster(devices, None, "auto", {}, 60, 120, 600), [devices], on_gpu=False) as start_group:
        workers = start_group(devices).add(EngineProbe, arguments)

        def on_all(method, *values):
            first, *others = workers.everywhere(method, *values)
            assert all(other == first for other in others)
            return first

        yield on_all


@pytest.fixture
def generate(call):
    call("load", 1)
    return partial(call, "generate")


def tokens_of(groups):
    return [[response.token_ids for response in group.responses] for group in groups]


def assert_sampled_by(groups, folder, version, temperature=1.0):
    model = changed_model(folder, version)
    assert [group.prompt_ids for group in groups] == [request.prompt_ids for request in REQUESTS]
    for group in groups:
        for response in group.responses:
            expected, _ = plain_scores(model, group.prompt_ids, response.token_ids, temperature)
            torch.testing.assert_close(torch.tensor(response.logprobs), flat([expected]), atol=2e-4, rtol=0)
            assert response.policy_version == version


def test_t5_logprobs_are_the_models_at_the_temperature(generate, folder):
    groups = generate(REQUESTS, SamplingParams(3, 24, temperature=0.7))
    assert [len(group.responses) for group in groups] == [3] * 4
    assert_sampled_by(groups, folder, 1, 0.7)
    assert generate([], SamplingParams(3, 24)) == []


@pytest.mark.parametrize("limit", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-4}, {"min_p": 1.0}])
def test_t5_each_limit_reaches_the_sampler(generate, folder, limit):
    model = changed_model(folder, 1)
    for group in generate(REQUESTS, SamplingParams(1, 10, **limit)):
        tokens = group.responses[0].token_ids
        logits = model(torch.tensor([group.prompt_ids + tokens])).logits[0, len(group.prompt_ids) - 1 : -1]
        assert tokens == logits.argmax(-1).tolist()


def test_t3_a_response_runs_to_its_first_end_token(generate):
    stopped, endless = (
        generate(REQUESTS, SamplingParams(8, 12, ignore_eos=ignore)) for ignore in (False, True)
    )
    ends = set()
    for short_group, long_group in zip(stopped, endless, strict=True):
        for short, long in zip(short_group.responses, long_group.responses, strict=True):
            end = next((i + 1 for i, token in enumerate(long.token_ids) if token in END_IDS), None)
            assert (short.token_ids, short.ended) == (long.token_ids[:end], end is not None)
            assert short.loss_mask == [True] * len(short.token_ids)
            assert (long.loss_mask, long.ended) == ([True] * 12, False)
            ends.add(end)
    assert None in ends and len(ends) > 3


def test_stop_tokens_and_strings_end_a_response_at_their_first_place(generate, folder):
    assert_stops(partial(generate, REQUESTS), folder)


def test_t6_a_response_has_its_own_stream_wherever_it_runs(generate):
    expected = tokens_of(generate(REQUESTS, SamplingParams(4, 16)))
    assert tokens_of(generate(REQUESTS[::-1], SamplingParams(4, 16))) == expected[::-1]
    assert tokens_of(generate(REQUESTS[2:3], SamplingParams(2, 16))) == [expected[2][:2]]
    alike = [Request([5, 6], (seed, step, row)) for seed in (0, 1) for step in (0, 1) for row in (0, 1)]
    groups = generate(alike, SamplingParams(4, 8, temperature=2, ignore_eos=True))
    assert len({tuple(tokens) for group in tokens_of(groups) for tokens in group}) == 32


def test_w1_nothing_of_earlier_weights_is_used_again(call, generate, folder):
    generate(REQUESTS, SamplingParams(2, 8))
    call("load", 2)
    assert_sampled_by(generate(REQUESTS, SamplingParams(2, 8)), folder, 2)


def test_w1_a_sleeping_engine_samples_only_after_new_weights(call, generate, folder):
    call("sleep")
    with pytest.raises(RuntimeError, match="no weights"):
        generate(REQUESTS, SamplingParams(2, 8))
    call("load", 3)
    assert_sampled_by(generate(REQUESTS, SamplingParams(2, 8)), folder, 3)


def test_w1_a_cut_rollout_goes_on_under_new_weights(call, generate, folder):
    sampling = SamplingParams(3, 20, may_be_cut=True)
    begun = call("cut", REQUESTS, sampling, 5)
    lengths = {len(r.token_ids) for group in begun for r in group.responses if not r.ended}
    assert 0 in lengths and 0 < max(lengths) <= 5
    call("load", 2)
    groups = generate(
        [replace(r, begun=group.responses) for r, group in zip(REQUESTS, begun, strict=True)], sampling
    )
    models = [changed_model(folder, version) for version in (1, 2)]
    for before, after in zip(begun, groups, strict=True):
        for start, whole in zip(before.responses, after.responses, strict=True):
            cut = len(start.token_ids)
            old, new = (plain_scores(model, after.prompt_ids, whole.token_ids)[0] for model in models)
            torch.testing.assert_close(
                torch.tensor(whole.logprobs), flat([old[:cut], new[cut:]]), atol=2e-4, rtol=0
            )
            assert whole.token_ids[:cut] == start.token_ids and sampling.is_complete(whole)
            assert (
                whole.policy_version == (1 if cut else 2)
                and len(whole.loss_mask) == len(whole.token_ids) <= 20
            )


def test_w2_a_sync_that_misses_a_tensor_is_an_error(call):
    # vLLM fuses this one with two others.
    with pytest.raises(RuntimeError, match=r"left out 1 tensors, such as .*k_proj"):
        call("load", 1, "model.layers.1.self_attn.k_proj.weight")
