"""The torch engine, and its choice of tokens, against plain transformers."""

import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch
from transformers import GenerationConfig

from tests.engine_probe import generate
from tests.obvious import flat, plain_model, plain_scores, random_groups
from tests.tiny import END, EOS, FAMILIES, TURN, VOCABULARY, save_tiny_model, tiny_tokenizer
from trainer.rollout.groups import GroupRequest
from workers.errors import WorkerError
from workers.model.files.loading import load_end_ids
from workers.model.policy import Policy
from workers.packing import TokenBudget
from workers.records import Batch, Response
from workers.requests import Request, SamplingParams, TokenPrompt
from workers.rollout.sampling import choose_tokens
from workers.rollout.torch_engine import decoder
from workers.rollout.torch_engine import engine as torch_engine
from workers.rollout.torch_engine.cache import Cache
from workers.rollout.torch_engine.decoder import Decoder
from workers.rollout.torch_engine.engine import EngineLimits, TorchEngine
from workers.settings import HeadSettings

ROOMY = EngineLimits(running_responses=256, prefill_tokens=8192, memory_bytes=2**30)
# So many end tokens that a random model ends its responses at varied lengths.
END_IDS = frozenset(range(2, VOCABULARY, 12))


def make_engine(folder, device="cpu", limits=ROOMY, end_ids=END_IDS, dtype=torch.float32):
    return TorchEngine(Policy.load(folder, dtype, torch.device(device), False), end_ids, limits)


def make_requests(lengths=(9, 1, 23, 4, 14), step=0):
    groups = random_groups([(length, []) for length in lengths])
    return [GroupRequest(group.prompt_ids, (1, step, index)) for index, group in enumerate(groups)]


def tokens_of(groups):
    return [[response.token_ids for response in group.responses] for group in groups]


def assert_logprobs_match(groups, model, temperature):
    for group in groups:
        for response in group.responses:
            expected, _ = plain_scores(model, group.prompt_ids, response.token_ids, temperature)
            torch.testing.assert_close(torch.tensor(response.logprobs), flat([expected]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_output_equals_generate(model_folder, family, device):
    model, requests = plain_model(model_folder(family), device), make_requests()
    groups = generate(
        make_engine(model_folder(family), device), requests, SamplingParams(1, 20, temperature=0)
    )
    for request, group in zip(requests, groups, strict=True):
        ids = torch.tensor([request.prompt_ids], device=device)
        expected = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=20,
            eos_token_id=sorted(END_IDS),
        )
        assert group.prompt_ids + group.responses[0].token_ids == expected[0].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_are_the_models_at_the_temperature(model_folder, family, device):
    limits = dataclasses.replace(ROOMY, running_responses=5)
    sampling = SamplingParams(3, 24, temperature=0.7, top_p=0.95, top_k=100)
    groups = generate(make_engine(model_folder(family), device, limits), make_requests(), sampling)
    assert_logprobs_match(groups, plain_model(model_folder(family), device), 0.7)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "gemma2", "falcon_h1"])
@pytest.mark.usefixtures("with_and_without_our_kernels")
def test_in_bfloat16_engine_and_actor_stay_close(model_folder, family, device):
    policy = Policy.load(model_folder(family), torch.bfloat16, device, False)
    groups = generate(
        TorchEngine(policy, frozenset([EOS]), ROOMY), make_requests((70, 5, 130)), SamplingParams(4, 150)
    )
    batch = Batch.of(groups)
    scores = policy.score(batch, TokenBudget(), HeadSettings(1.0, 64))
    assert (batch.rollout_logprobs - scores.logprobs.cpu()).abs().mean() < 0.03


@pytest.mark.parametrize("family", ["llama", "mistral", "bloom"])
def test_samples_do_not_depend_on_the_batch(model_folder, family, device):
    folder, requests, sampling = model_folder(family), make_requests(), SamplingParams(4, 40)
    expected = tokens_of(generate(make_engine(folder, device), requests, sampling))
    for limits in [EngineLimits(1, 8192, 2**30), EngineLimits(3, 1, 2**30), EngineLimits(7, 20, 150_000)]:
        assert tokens_of(generate(make_engine(folder, device, limits), requests, sampling)) == expected
    engine = make_engine(folder, device)
    assert tokens_of(generate(engine, requests[::-1], sampling)) == expected[::-1]
    assert tokens_of(generate(engine, requests[2:3], SamplingParams(2, 40))) == [expected[2][:2]]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_gpus_bursts_and_rounded_lengths_change_no_token(
    model_folder, family, monkeypatch, torch_kernels
):
    class Repeater:
        def run(self, step, shape, times):
            for _ in range(times):
                step(shape)

    def as_on_a_gpu(self, *arguments, construct=Decoder.__init__):
        construct(self, *arguments)
        self._replayer = Repeater()

    engine = make_engine(
        model_folder(family), limits=EngineLimits(7, 8192, 2**30), end_ids=frozenset(range(5))
    )
    requests, sampling = make_requests((9, 70, 23)), SamplingParams(5, 90)
    expected = tokens_of(generate(engine, requests, sampling))
    monkeypatch.setattr(Decoder, "__init__", as_on_a_gpu)
    for module in (decoder, torch_engine):
        monkeypatch.setattr(module, "stored_length", lambda length, _: length + -length % 64)
    assert tokens_of(generate(engine, requests, sampling)) == expected


def test_spare_rows_let_a_graph_outlast_the_rows_that_end_and_change_nothing(
    model_folder, monkeypatch, torch_kernels
):
    exact, rounded = [], []

    def as_on_a_gpu(self, *arguments, construct=Decoder.__init__):
        def run(step, shape, times):
            exact.append(len(self.rows))
            rounded.append(shape.rows)
            step(shape)

        construct(self, *arguments)
        self._replayer = SimpleNamespace(run=run)

    engine = make_engine(model_folder("mistral"), limits=EngineLimits(61, 8192, 2**30))
    requests, sampling = make_requests(range(1, 14)), SamplingParams(11, 30)
    expected = tokens_of(generate(engine, requests, sampling))
    monkeypatch.setattr(Decoder, "__init__", as_on_a_gpu)
    groups = generate(engine, requests, sampling)
    assert tokens_of(groups) == expected
    assert_logprobs_match(groups[:3], plain_model(model_folder("mistral")), 1.0)
    assert all(count <= size < 1.25 * count for count, size in zip(exact, rounded, strict=True))
    assert len(set(rounded)) < len(set(exact))


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "gemma2", "bloom", "llama4_text", "nemotron_h", "qwen3_5_text"]
)
def test_aborting_and_continuing_under_the_same_weights_changes_no_token(model_folder, family, device):
    engine = make_engine(model_folder(family), device, EngineLimits(7, 30, 2**30))
    requests, sampling = make_requests(), SamplingParams(3, 30)
    expected = generate(engine, requests, sampling)

    def first_tokens(response, count):
        reason = response.finish_reason if count >= len(response.token_ids) else None
        return Response.of(response.token_ids[:count], response.logprobs[:count], reason)

    # Even a model that generates a group at a time must take up another engine's leftovers.
    partial = [list(map(first_tokens, group.responses, (0, 1, 6))) for group in expected]
    for tokens in (1, 2, 5, 3, None):
        requests = [dataclasses.replace(r, responses=p) for r, p in zip(requests, partial, strict=True)]
        groups = generate(engine, requests, sampling, tokens)
        partial = [group.responses for group in groups]
    assert tokens_of(groups) == tokens_of(expected)
    assert_logprobs_match(groups, plain_model(model_folder(family), device), 1.0)


def test_a_later_request_joins_the_running_batch_only_if_it_fits(model_folder, monkeypatch):
    prefilled, prefill = [], Decoder.prefill
    monkeypatch.setattr(
        Decoder,
        "prefill",
        lambda self, new, slots: prefilled.append((self, new)) or prefill(self, new, slots),
    )
    engine, sampling = make_engine(model_folder()), SamplingParams(3, 6, ignore_eos=True)
    first, short, long = (TokenPrompt(index, [5] * length) for index, length in enumerate((4, 3, 9)))
    engine.submit([Request(0, first, (0,), sampling)])
    assert engine.step(2) == []
    # The cache has one slot, so the short prompt waits for it. An equal prompt need not be the same object.
    later = [dataclasses.replace(first), short, long]
    engine.submit([Request(id, prompt, (id,), sampling) for id, prompt in enumerate(later, 1)])
    assert [completion.id for completion in engine.step(None)] == [0, 1, 2, 3]
    decoders, prompts = zip(*prefilled, strict=True)
    assert prompts == ([first], [short], [long]) and decoders[0] is decoders[1] is not decoders[2]
    assert engine._batch is None


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_response_runs_to_its_first_end_token(model_folder, family, device):
    engine = make_engine(model_folder(family), device)
    stopped = generate(engine, make_requests(), SamplingParams(6, 12))
    endless = generate(engine, make_requests(), SamplingParams(6, 12, ignore_eos=True))
    outcomes = set()
    for short_group, long_group in zip(stopped, endless, strict=True):
        for short, long in zip(short_group.responses, long_group.responses, strict=True):
            end = next((i + 1 for i, token in enumerate(long.token_ids) if token in END_IDS), None)
            assert (short.token_ids, short.ended) == (long.token_ids[:end], end is not None)
            assert (len(long.token_ids), long.finish_reason) == (12, "length")
            outcomes.add(end)
    assert {1, None} < outcomes


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_limit_of_one_token(model_folder, family, device):
    groups = generate(make_engine(model_folder(family), device), make_requests(), SamplingParams(3, 1))
    assert [[len(tokens) for tokens in group] for group in tokens_of(groups)] == [[1] * 3] * 5


def test_end_tokens_come_from_every_place_that_names_one(tmp_path):
    save_tiny_model(tmp_path, eos_token_id=TURN)
    GenerationConfig(eos_token_id=[END, 9]).save_pretrained(tmp_path)
    assert load_end_ids(str(tmp_path), plain_model(tmp_path).config, tiny_tokenizer()) == {TURN, END, 9, EOS}


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_the_models_generation_config_has_no_say(model_folder, tmp_path, family):
    save_tiny_model(tmp_path, **FAMILIES[family])
    opinions = {"repetition_penalty": 5.0, "min_new_tokens": 9, "suppress_tokens": list(range(100))}
    GenerationConfig(do_sample=True, temperature=0.1, top_k=2, **opinions).save_pretrained(tmp_path)
    requests, sampling = make_requests(), SamplingParams(2, 12)
    expected = generate(make_engine(model_folder(family)), requests, sampling)
    assert generate(make_engine(str(tmp_path)), requests, sampling) == expected


def test_each_prompt_is_computed_once_and_finished_rows_cost_nothing(model_folder):
    policy = Policy.load(model_folder(), torch.float32, torch.device("cpu"), False)
    fed = []
    policy.model.model.norm.register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].shape[1]))
    limits = dataclasses.replace(ROOMY, running_responses=6, prefill_tokens=23)
    groups = generate(TorchEngine(policy, END_IDS, limits), make_requests(), SamplingParams(4, 30))
    needed = sum(len(g.prompt_ids) + sum(len(r.token_ids) - 1 for r in g.responses) for g in groups)
    assert sum(fed) == needed
    assert max(fed) == 23


def test_waiting_rows_are_admitted_within_the_memory_budget(model_folder, monkeypatch):
    allocated, running = [], []
    allocate, advance = Cache.allocate, Decoder.advance
    monkeypatch.setattr(Cache, "allocate", lambda *args: allocated.append(allocate(*args)) or allocated[-1])
    monkeypatch.setattr(Decoder, "advance", lambda self: running.append(len(self.rows)) or advance(self))
    limits = dataclasses.replace(ROOMY, memory_bytes=100_000)
    generate(make_engine(model_folder(), limits=limits), make_requests(), SamplingParams(8, 30))
    assert sum(tensor.nbytes for cache in allocated for tensor in cache.by_slot()) <= 100_000
    assert max(running) == 4
    assert running.count(4) > len(running) / 2

    with pytest.raises(WorkerError, match="gpu_memory_utilization"):
        generate(
            make_engine(model_folder(), limits=EngineLimits(8, 8, 1000)),
            make_requests(),
            SamplingParams(8, 30),
        )


@pytest.mark.parametrize("family", ["llama-tied-biased", "bloom"])
def test_a_rollout_uses_the_weights_last_loaded(model_folder, family, device):
    engine, model = make_engine(model_folder(family), device), plain_model(model_folder(family), device)
    generate(engine, make_requests(), SamplingParams(2, 8))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.05 * torch.randn_like(weight))
    engine.load_weights(model.named_parameters(), version=7)
    groups = generate(engine, make_requests(), SamplingParams(2, 8))
    assert_logprobs_match(groups, model, 1.0)
    assert {response.policy_version for group in groups for response in group.responses} == {7}
    with pytest.raises(RuntimeError, match="left out 1 tensors"):
        engine.load_weights(list(model.named_parameters())[1:], version=8)


@pytest.mark.parametrize(
    "sampling", [SamplingParams(2, 4), SamplingParams(2, 4, top_p=0.5), SamplingParams(1, 4, temperature=0)]
)
def test_non_finite_logits_are_an_error(model_folder, sampling, device):
    engine = make_engine(model_folder(), device)
    weights = plain_model(model_folder(), device).named_parameters()
    engine.load_weights(((name, weight * math.nan) for name, weight in weights), version=1)
    with pytest.raises(WorkerError, match="not finite"):
        generate(engine, make_requests(), sampling)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.1, 0.4, 0, 0.3, 0.2]),
        ({"temperature": 0.5}, [0.01, 0.16, 0, 0.09, 0.04]),
        ({"top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"top_k": 50}, [0.1, 0.4, 0, 0.3, 0.2]),
        ({"top_p": 0.75}, [0, 0.4, 0, 0.3, 0.2]),
        ({"top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 0.4, 0, 0.3, 0]),
        ({"min_p": 0.4}, [0, 0.4, 0, 0.3, 0.2]),
        # Within what min_p leaves, 0.4 is more than half.
        ({"min_p": 0.6, "top_p": 0.5}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.4, "temperature": 0.5}, [0, 0.16, 0, 0.09, 0]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_follow_the_configured_distribution(options, weights, device):
    uniforms = torch.linspace(0, 1 - 2**-53, 2000, dtype=torch.float64, device=device)
    logits = torch.tensor([0.1, 0.4, 0, 0.3, 0.2], device=device).log().expand(len(uniforms), -1)
    tokens, _ = choose_tokens(logits, uniforms, SamplingParams(1, 1, **options))
    shares, expected = tokens.cpu().bincount(minlength=5) / len(tokens), torch.tensor(weights) / sum(weights)
    torch.testing.assert_close(shares, expected, atol=1e-3, rtol=0)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("vocabulary", [5, 128, 1000])
def test_drawing_by_blocks_inverts_the_whole_running_sum(vocabulary):
    generator = torch.Generator().manual_seed(0)
    logits = 4 * torch.randn(500, vocabulary, generator=generator)
    # Tokens that are ruled out, at both ends and in whole blocks.
    logits[:, 0] = logits[:, -1] = logits[:, 128:400] = -torch.inf
    uniforms = torch.rand(500, dtype=torch.float64, generator=generator)
    uniforms[:2] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    tokens, logprobs = choose_tokens(logits, uniforms, SamplingParams(1, 1))
    cumulative = logits.double().softmax(-1).cumsum(-1)
    assert torch.equal(tokens[2:], torch.searchsorted(cumulative, uniforms[:, None], right=True)[2:, 0])
    assert logprobs.isfinite().all()
    torch.testing.assert_close(logprobs, logits.log_softmax(-1).gather(-1, tokens[:, None])[:, 0])
