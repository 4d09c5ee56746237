"""What every rollout engine promises."""

import pickle
import sys
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter

import pytest
import torch
from transformers import GenerationConfig

from tests import engine_probe
from tests.engine_probe import EngineProbe, changed_model
from tests.local_vllm import VLLM_SHAPE, vllm_server
from tests.obvious import flat, plain_scores, random_groups
from tests.stops import assert_stops
from tests.tiny import VOCABULARY, save_tiny_model, tiny_tokenizer
from trainer.rollout.groups import GroupAssembler, GroupRequest
from trainer.rollout.running import RunningGroups
from workers.placement.engine_pool import EnginePool
from workers.placement.handle import Handle
from workers.placement.layout import Cluster, Devices
from workers.ranks import Ranks
from workers.records import Batch
from workers.requests import Request, SamplingParams, TokenPrompt
from workers.rollout.server import Server, ServerEngine, ServerSettings
from workers.rollout.stop_strings import StopStrings
from workers.settings import EngineSettings

# So many that a random model ends its responses at varied lengths. The tokenizer's own is not among them.
END_IDS = frozenset(range(3, VOCABULARY, 12))
# One prompt is long enough for vLLM's prefix cache to hold a block of it.
REQUESTS = [
    GroupRequest(group.prompt_ids, (1, 0, index))
    for index, group in enumerate(random_groups([(length, []) for length in (9, 1, 150, 14)]))
]


@pytest.fixture(
    scope="module",
    params=[
        "torch",
        "pool",
        *(pytest.param(n, marks=pytest.mark.stack) for n in ("vllm-1", "vllm-2", "server")),
    ],
)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def folder(kind, tmp_path_factory):
    # On a CPU, the reload of vLLM's server leaves a tied head as it was.
    is_tied = kind != "server"
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=is_tied, **VLLM_SHAPE)
    opinions = {"repetition_penalty": 5.0, "temperature": 0.1, "top_k": 2, "max_new_tokens": 2}
    GenerationConfig(do_sample=True, **opinions).save_pretrained(folder)
    return folder


def in_process(probes):
    """A handle on workers in this process. Arguments are pickled, as they are on Ray."""

    def start(probe, method, *arguments):
        return attrgetter(method)(probe)(*pickle.loads(pickle.dumps(arguments)))

    return Handle([partial(start, p) for p in probes], lambda done, _: done, lambda done, _: done, 600)


@contextmanager
def on_ray(arguments, size):
    from workers.placement.ray_actors import reserve

    devices = Devices(1, size, "trainer")
    with reserve(Cluster(devices, None, "auto", {}, 60, 120, 600), [devices], on_gpu=False) as start_group:
        workers = start_group(devices).add(EngineProbe, arguments)

        def wait_for_equal_results(calls, timeout):
            first, *others = results = workers.wait(calls, timeout)
            assert all(other == first for other in others)
            return results

        yield replace(workers, wait=wait_for_equal_results)


@contextmanager
def on_a_server(folder, scratch):
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", folder]
    command += ["--logprobs-mode", "processed_logprobs"]
    with vllm_server(command, scratch / "server.log", {"VLLM_SERVER_DEV_MODE": "1"}) as wait:
        settings, versions = ServerSettings(wait(), 16, 200, torch.float32, 300, 300, 600), []

        def write_weights(target):
            changed_model(folder, versions[-1]).save_pretrained(target)

        with closing(Server(settings, pytest.fail)) as server:
            engine = ServerEngine(server, END_IDS, scratch / "staged", write_weights)
            yield engine, lambda version: versions.append(version) or engine.sync_weights(version)


@pytest.fixture(scope="module")
def backend(request, kind, folder, tmp_path_factory):
    """An engine, and a function that loads a version of `changed_model` into it."""

    def arguments(name, max_sequences, size=1):
        options = {"enforce_eager": True, "max_model_len": 200}
        settings = EngineSettings(
            name, "rollout", torch.float32, max_sequences, 8192, 0.2, True, size, options
        )
        return folder, settings, END_IDS

    match kind.split("-"):
        case ["torch"]:
            probe = EngineProbe(arguments("torch", 7), Ranks())
            yield probe.engine, probe.load
        case ["pool"]:
            workers = in_process([EngineProbe(arguments("torch", 4), Ranks()) for _ in range(2)])
            yield EnginePool(workers.split(1)), partial(workers.everywhere, "load")
        case ["vllm", size]:
            request.getfixturevalue("vllm_cluster")
            with on_ray(arguments("vllm", 7, int(size)), int(size)) as workers:
                yield EnginePool([workers]), partial(workers.everywhere, "load")
        case _:
            with on_a_server(folder, tmp_path_factory.mktemp("server")) as served:
                yield served


@pytest.fixture
def load(backend):
    return backend[1]


@pytest.fixture
def engine(backend, load):
    load(1)
    return backend[0]


@pytest.fixture
def generate(engine):
    return partial(engine_probe.generate, engine)


@pytest.fixture
def local_weights(engine):
    if isinstance(engine, ServerEngine):
        pytest.skip("a server keeps its weights, and reads them from files")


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


def test_logprobs_are_the_models_at_the_temperature(generate, folder):
    groups = generate(REQUESTS, SamplingParams(3, 24, temperature=0.7))
    assert [len(group.responses) for group in groups] == [3] * 4
    assert_sampled_by(groups, folder, 1, 0.7)
    assert generate([], SamplingParams(3, 24)) == []


@pytest.mark.parametrize("limit", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-4}, {"min_p": 1.0}])
def test_each_limit_reaches_the_engine(generate, folder, limit):
    model = changed_model(folder, 1)
    for group in generate(REQUESTS, SamplingParams(1, 10, **limit)):
        tokens = group.responses[0].token_ids
        logits = model(torch.tensor([group.prompt_ids + tokens])).logits[0, len(group.prompt_ids) - 1 : -1]
        assert tokens == logits.argmax(-1).tolist()


def test_a_response_runs_to_its_first_end_token(generate):
    stopped, endless = (
        generate(REQUESTS, SamplingParams(8, 12, ignore_eos=ignore)) for ignore in (False, True)
    )
    ends = set()
    for short_group, long_group in zip(stopped, endless, strict=True):
        for short, long in zip(short_group.responses, long_group.responses, strict=True):
            end = next((i + 1 for i, token in enumerate(long.token_ids) if token in END_IDS), None)
            assert (short.token_ids, short.ended) == (long.token_ids[:end], end is not None)
            assert (len(long.token_ids), long.finish_reason) == (12, "length")
            ends.add(end)
    assert None in ends and len(ends) > 3
    for batch in map(Batch.of, (stopped, endless)):
        assert batch.loss_mask.tolist() == [True] * sum(batch.lengths)


def test_stop_tokens_and_strings_end_a_response_at_their_first_place(generate, folder):
    assert_stops(partial(generate, REQUESTS), folder)


def test_a_later_turn_has_its_own_limit_and_no_stop_string_of_its_context(engine, folder):
    # Any token after the context would end a turn that looked back.
    context, prompt = tiny_tokenizer().encode("a STOP", add_special_tokens=False), TokenPrompt(0, [5, 6, 7])
    sampling = SamplingParams(3, 24, ignore_eos=True, stop=StopStrings(("STOP",), str(folder)))
    start, lengths = len(context), (1, 5, 18)
    engine.submit([Request(n, prompt, (n,), sampling, context, start, start + n) for n in lengths])
    completions = sorted(engine.step(None), key=attrgetter("id"))
    assert [(len(c.token_ids), c.finish_reason) for c in completions] == [(n, "length") for n in lengths]
    for turn in completions:
        expected, _ = plain_scores(changed_model(folder, 1), prompt.token_ids + context, list(turn.token_ids))
        torch.testing.assert_close(torch.tensor(turn.logprobs), flat([expected]), atol=2e-4, rtol=0)


def test_a_response_has_its_own_stream_wherever_it_runs(generate):
    expected = tokens_of(generate(REQUESTS, SamplingParams(4, 16)))
    assert tokens_of(generate(REQUESTS[::-1], SamplingParams(4, 16))) == expected[::-1]
    assert tokens_of(generate(REQUESTS[2:3], SamplingParams(2, 16))) == [expected[2][:2]]
    alike = [GroupRequest([5, 6], (seed, step, row)) for seed in (0, 1) for step in (0, 1) for row in (0, 1)]
    groups = generate(alike, SamplingParams(4, 8, temperature=2, ignore_eos=True))
    assert len({tuple(tokens) for group in tokens_of(groups) for tokens in group}) == 32


def test_nothing_of_earlier_weights_is_used_again(load, generate, folder):
    generate(REQUESTS, SamplingParams(2, 8))
    load(2)
    assert_sampled_by(generate(REQUESTS, SamplingParams(2, 8)), folder, 2)


def test_a_sleeping_engine_samples_only_after_new_weights(engine, local_weights, load, generate, folder):
    engine.sleep()
    with pytest.raises(RuntimeError, match="no weights"):
        generate(REQUESTS, SamplingParams(2, 8))
    load(3)
    assert_sampled_by(generate(REQUESTS, SamplingParams(2, 8)), folder, 3)


def test_an_aborted_rollout_goes_on_under_new_weights(engine, load, generate, folder):
    sampling = SamplingParams(3, 20, may_be_cut=True)
    aborted = generate(REQUESTS, sampling, 4)
    lengths = {len(r.token_ids) for group in aborted for r in group.responses if not r.ended}
    # A server starts every request in its first step, while the others have no room for some.
    assert (0 in lengths or isinstance(engine, ServerEngine)) and 0 < max(lengths) <= 4
    load(2)
    groups = generate(
        [replace(r, responses=group.responses) for r, group in zip(REQUESTS, aborted, strict=True)], sampling
    )
    models = [changed_model(folder, version) for version in (1, 2)]
    for before, after in zip(aborted, groups, strict=True):
        for start, whole in zip(before.responses, after.responses, strict=True):
            cut = len(start.token_ids)
            old, new = (plain_scores(model, after.prompt_ids, whole.token_ids)[0] for model in models)
            torch.testing.assert_close(
                torch.tensor(whole.logprobs), flat([old[:cut], new[cut:]]), atol=2e-4, rtol=0
            )
            assert whole.token_ids[:cut] == start.token_ids and whole.finish_reason
            assert whole.ended or len(whole.token_ids) == 20
            assert (
                whole.policy_version == (1 if cut else 2)
                and len(whole.logprobs) == len(whole.token_ids) <= 20
            )


def test_requests_may_be_submitted_while_others_run(engine, generate):
    # The later ones include a longer prompt, a running one and other sampling parameters.
    samplings = [
        SamplingParams(2, 12, temperature, ignore_eos=True, may_be_cut=True) for temperature in (1, 0.5)
    ]
    expected = [tokens_of(generate(REQUESTS, sampling)) for sampling in samplings]
    warm, cold = (GroupAssembler(REQUESTS, sampling) for sampling in samplings)
    engine.submit(warm.requests[:3])
    assert engine.step(3) == []
    engine.submit(warm.requests[3:] + [replace(r, id=r.id + 100) for r in cold.requests])
    completions = engine.step(None)
    warm.add(c for c in completions if c.id < 100)
    cold.add(replace(c, id=c.id - 100) for c in completions if c.id >= 100)
    assert [tokens_of(warm.groups), tokens_of(cold.groups)] == expected


def test_polling_gives_the_tokens_of_stepping(engine, generate):
    sampling = SamplingParams(3, 12, may_be_cut=True)
    expected, assembler = tokens_of(generate(REQUESTS, sampling)), GroupAssembler(REQUESTS, sampling)
    engine.submit(assembler.requests[:5])
    assembler.add(engine.poll(2))
    engine.submit(assembler.requests[5:])
    while len(assembler.complete) < len(REQUESTS):
        assembler.add(engine.poll(2))
    assert tokens_of(assembler.groups) == expected and engine.poll(2) == []


def test_continuous_groups_join_at_any_time_and_go_on_under_each_new_version(engine, load, folder):
    sampling = SamplingParams(3, 32, may_be_cut=True, longest_prompt=150)
    running, responses, version = RunningGroups(engine, sampling), dict.fromkeys(range(len(REQUESTS)), ()), 1
    expected = {(index, sample): [] for index in responses for sample in range(3)}
    while unfinished := [
        i for i, group in responses.items() if not (group and all(r.finish_reason for r in group))
    ]:
        for index in unfinished:
            running.start({index: replace(REQUESTS[index], responses=responses[index])})
            responses |= running.poll(3)
        responses |= running.abort()
        model = changed_model(folder, version)
        for (index, sample), logprobs in expected.items():
            if tokens := responses[index][sample].token_ids:
                logprobs += plain_scores(model, REQUESTS[index].prompt_ids, tokens)[0][
                    len(logprobs) :
                ].tolist()
        load(version := version + 1)
    assert version > 2 and running.new_tokens == sum(map(len, expected.values()))
    for (index, sample), logprobs in expected.items():
        assert list(responses[index][sample].logprobs) == pytest.approx(logprobs, abs=2e-4)


def test_aborting_some_requests_leaves_the_others_running(engine, generate):
    sampling = SamplingParams(3, 12, ignore_eos=True, may_be_cut=True)
    expected = [tokens for group in tokens_of(generate(REQUESTS, sampling)) for tokens in group]
    engine.submit(GroupAssembler(REQUESTS, sampling).requests)
    assert engine.step(3) == []
    # Among them are running and waiting ones, and all of one prompt's.
    aborted = engine.abort(ids := [0, 3, 4, 5, 7, 11])
    assert sorted(c.id for c in aborted) == ids and any(c.token_ids for c in aborted)
    for completion in aborted:
        assert completion.token_ids == expected[completion.id][: len(completion.token_ids)]
        assert (completion.finish_reason, completion.policy_version) == (None, 1)
    finished = {c.id: c.token_ids for c in engine.step(None)}
    assert finished == {id: tokens for id, tokens in enumerate(expected) if id not in ids}
    assert engine.abort(ids) == []


def test_sleep_returns_the_unfinished_requests(engine):
    engine.submit(GroupAssembler(REQUESTS, SamplingParams(1, 12, ignore_eos=True, may_be_cut=True)).requests)
    engine.step(2)
    assert sorted((c.id, c.finish_reason) for c in engine.sleep()) == [(id, None) for id in range(4)]


def test_an_id_cannot_be_used_twice_at_once(engine):
    engine.submit(requests := GroupAssembler(REQUESTS[:1], SamplingParams(1, 2)).requests)
    with pytest.raises(ValueError, match="same id"):
        engine.submit(requests)
    assert len(engine.step(None)) == 1


def test_weights_cannot_change_under_a_running_request(engine, local_weights, load):
    engine.submit(GroupAssembler(REQUESTS, SamplingParams(1, 2)).requests)
    with pytest.raises(RuntimeError, match="Abort the unfinished"):
        load(2)
    assert {completion.policy_version for completion in engine.step(None)} == {1}


def test_a_sync_that_misses_a_tensor_is_an_error(local_weights, load):
    # vLLM fuses this one with two others.
    with pytest.raises(RuntimeError, match=r"left out 1 tensors, such as .*k_proj"):
        load(1, "model.layers.1.self_attn.k_proj.weight")
