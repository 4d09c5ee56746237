"""The C++ kernels in bfloat16: they compute in float32, and round once."""

from functools import cache, partial

import pytest
import torch
from torch.nn.functional import linear
from torch.nn.utils.rnn import pad_sequence

from tests.engine_probe import generate
from tests.obvious import flat, plain_model, relative_error
from tests.workers.native_cases import (
    BUILDS,
    NATIVE_STEP_MODEL_TYPES,
    TILED_BUILDS,
    build_name,
    each_build,
    layouts,
    save_odd_model,
    whole_numbers,
)
from tests.workers.test_attention import assert_as_a_dense_mask, pack_of_shapes, under, visible_in
from tests.workers.test_rollout import make_engine, make_requests
from workers.model.attention import PackedAttention
from workers.model.layers.attention_kernels import Layer
from workers.native import library, logits, matmul, rows
from workers.native.products import few_rows_linear, gemm
from workers.records import Batch
from workers.requests import SamplingParams
from workers.rollout.torch_engine.native_step import has_native_step

pytestmark = [
    *each_build,
    pytest.mark.parametrize("native_build", BUILDS + TILED_BUILDS, ids=build_name, indirect=True),
]
BFLOAT = torch.bfloat16


def assert_rounded_once(actual, exact):
    torch.testing.assert_close(actual, exact.to(BFLOAT), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1),
        (1, 2, 1),
        (5, 3, 7),
        (8, 16, 48),
        (49, 577, 33),
        (103, 1200, 301),
        (9, 1, 50),
        (3, 0, 2),
        (300, 810, 70),
        (33, 800, 1300),
        (810, 34, 800),
    ],
)
def test_a_matmul_in_every_layout(sizes):
    count, depth, columns = sizes
    left, right = whole_numbers(count, depth, dtype=BFLOAT), whole_numbers(columns, depth, dtype=BFLOAT)
    start, exact = whole_numbers(count, columns), left.float() @ right.float().T
    for left_view in layouts(left):
        for right_view in layouts(right):
            assert_rounded_once(gemm(left_view, right_view.T), exact)
            assert torch.equal(gemm(left_view, right_view.T, into=start.clone()), start + exact)


@pytest.mark.parametrize("depth", [1, 20, 21])
def test_a_matmul_with_a_broadcast_gradient(depth):
    right = whole_numbers(depth, 9, dtype=BFLOAT)
    for shape in ((1, 1), (1, depth), (13, 1)):
        left = whole_numbers(*shape, dtype=BFLOAT).expand(13, depth)
        assert_rounded_once(gemm(left, right), left.float() @ right.float())


@pytest.mark.parametrize("count", [0, 1, 17, 33, 81, 150])
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(1, 1), (2, 23), (7, 23), (70, 413), (32, 32), (96, 413), (64, 1001)]
)
def test_a_linear_layer(count, inputs, outputs):
    given, weight = whole_numbers(1, count, inputs), whole_numbers(outputs, inputs)
    bias = whole_numbers(outputs)
    for operands in ((given, weight), (given, weight, bias)):
        assert_rounded_once(matmul.linear(*(part.to(BFLOAT) for part in operands)), linear(*operands))


def test_every_kind_of_number_is_read_and_rounded_as_torch_does():
    numbers = torch.arange(-(2**15), 2**15 - 1, dtype=torch.int16).view(BFLOAT)
    total = torch.ones(len(numbers))
    rows.add_to_floats(total, numbers)
    torch.testing.assert_close(total, numbers.float() + 1, rtol=0, atol=0, equal_nan=True)
    # The gate passes these unchanged. The first gives ties, and both overflow.
    for gate in (96, 127):
        assert_rounded_once(rows.gated(torch.full_like(numbers, gate), numbers), gate * numbers.float())


@pytest.mark.parametrize("size", [1, 7, 100])
def test_the_norm_and_the_gate(size):
    (hidden, up, grad), weight = torch.randn(3, 11, size, dtype=BFLOAT), torch.randn(size, dtype=BFLOAT)

    def results(hidden, up, grad, weight):
        output, factor = rows.normed(hidden, weight, 0.1)
        of_norm = rows.norm_gradients(grad, hidden, weight, factor)
        return output, *of_norm, rows.gated(hidden, up), *rows.gate_gradients(grad, hidden, up, True)

    given = hidden, up, grad, weight
    for actual, exact in zip(results(*given), results(*(x.float() for x in given)), strict=True):
        assert_rounded_once(actual, exact)


def test_scores_of_logits_and_their_gradient():
    output, targets, weights = (
        3 * torch.randn(5, 1031, dtype=BFLOAT),
        torch.randint(1031, (5,)),
        torch.randn(2, 5),
    )
    exact = output.float()
    assert torch.equal(logits.scores(output, targets, 1.25), logits.scores(exact, targets, 1.25))
    for x in (output, exact):
        logits.into_gradient(x, targets, 1.25, *weights)
    assert_rounded_once(output, exact)


def test_attention_and_its_gradients():
    assert_as_a_dense_mask(Layer(0.3, 100, None), dtype=BFLOAT, tolerance=0.03)


def output_and_gradients(attend, states, grad, dtype=BFLOAT):
    inputs = [given.to(dtype).detach().requires_grad_() for given in states]
    output = attend(*inputs)
    return [result.double() for result in (output, *torch.autograd.grad(output, inputs, grad.to(dtype)))]


@cache
def attention_case(heads, kv_heads, size, window):
    """A pack, its states and gradient, the exact results, and plain bfloat16's errors. Builds share it."""
    pack = pack_of_shapes([(161, [50, 1, 2, 66]), (1, [3]), (64, [33])])
    counts = (heads, kv_heads, kv_heads, heads)
    *states, grad = (torch.randn(len(pack.positions), count, size, dtype=BFLOAT) for count in counts)
    attend = partial(under, visible_in(pack, window), scale=0.2)
    plain, exact = (output_and_gradients(attend, states, grad, dtype) for dtype in (BFLOAT, torch.float64))
    return pack, states, grad, [result.float() for result in exact], list(map(relative_error, plain, exact))


@pytest.mark.parametrize("window", [None, 3, 65, 130])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (2, 2, 10), (7, 1, 72), (4, 2, 128)])
def test_attention_is_closer_to_exact_than_plain_bfloat16_is(heads, kv_heads, size, window):
    pack, states, grad, exact, plain_errors = attention_case(heads, kv_heads, size, window)
    attend = partial(PackedAttention(pack.segments, torch.device("cpu")), Layer(0.2, window, None))
    errors = map(relative_error, output_and_gradients(attend, states, grad), exact)
    for error, plain_error in zip(errors, plain_errors, strict=True):
        assert error < plain_error


def test_a_sequences_attention_does_not_depend_on_the_rest_of_the_pack():
    alone, pack = pack_of_shapes([(70, [40, 9])]), pack_of_shapes([(13, [5]), (70, [40, 9]), (3, [2])])
    first = pack.segments[2].tokens.start
    span, states = (
        slice(first, first + len(alone.positions)),
        torch.randn(3, len(alone.positions), 2, 32, dtype=BFLOAT),
    )
    among_nans = torch.full((3, len(pack.positions), 2, 32), torch.nan, dtype=BFLOAT)
    among_nans[:, span] = states

    def results(pack, states):
        attend = PackedAttention(pack.segments, torch.device("cpu"))
        output = attend(Layer(0.2, None, None), *states.requires_grad_())
        return torch.cat([output[None], *torch.autograd.grad(output, states, output.detach())])

    torch.testing.assert_close(
        results(pack, among_nans)[:, span], results(alone, states), rtol=2**-7, atol=1e-5
    )


def test_a_rows_matmul_depends_on_neither_its_neighbours_nor_the_threads(monkeypatch):
    given, weight = torch.randn(41, 704, dtype=BFLOAT), torch.randn(310, 704, dtype=BFLOAT)
    expected = few_rows_linear(given, weight), gemm(given, weight.T)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert torch.equal(few_rows_linear(given[30:33], weight), expected[0][30:33])
    assert torch.equal(gemm(given[30:33], weight.T), expected[1][30:33])


@pytest.fixture(scope="module")
def odd_models(tmp_path_factory):
    """Returns a folder, with its plain model in float32 and in bfloat16. All builds share them."""

    @cache
    def models(model_type, **sizes):
        folder = save_odd_model(tmp_path_factory.mktemp(model_type), model_type, **sizes)
        return folder, plain_model(folder), plain_model(folder, dtype=BFLOAT)

    return models


@torch.no_grad()
def plain_logprobs(model, group):
    """A group's in one pass. No token sees the padding, which is on the right."""
    rows = [torch.tensor(group.prompt_ids + response.token_ids) for response in group.responses]
    ids = pad_sequence(rows, batch_first=True)
    logprobs = model(ids, attention_mask=torch.ones_like(ids)).logits[:, :-1].float().log_softmax(-1)
    chosen = logprobs.gather(-1, ids[:, 1:, None])[..., 0]
    return flat(chosen[i, len(group.prompt_ids) - 1 : len(row) - 1] for i, row in enumerate(rows))


@pytest.mark.parametrize(
    ("model_type", "hidden", "inner"),
    [*((name, 42, 74) for name in NATIVE_STEP_MODEL_TYPES), ("llama", 42, 75), ("llama", 96, 160)],
)
def test_decoding_is_as_close_to_float32_as_transformers_is(odd_models, model_type, hidden, inner):
    folder, *models = odd_models(model_type, hidden_size=hidden, intermediate_size=inner)
    engine = make_engine(folder, end_ids=frozenset(range(2, 261, 40)), dtype=BFLOAT)
    assert has_native_step(engine._policy) == (inner % 2 == 0)
    groups = generate(engine, make_requests((70, 1, 9)), SamplingParams(7, 30))
    exact, plain = (flat(plain_logprobs(model, group) for group in groups) for model in models)
    ours = Batch.of(groups).rollout_logprobs
    assert (ours - exact).abs().mean() < 1.2 * (plain - exact).abs().mean()


def test_mixed_precisions_are_refused_before_any_memory_is_read():
    narrow, wide = torch.ones(2, 2, dtype=BFLOAT), torch.ones(2, 2)
    assert not library.serves(wide, narrow)
    for wrong in (
        lambda: gemm(wide, narrow),
        lambda: gemm(narrow, narrow, into=narrow),
        lambda: few_rows_linear(narrow, wide),
        lambda: few_rows_linear(wide, wide, narrow[0]),
        lambda: few_rows_linear(narrow[:, :1], narrow[:, :1]),
        lambda: rows.normed(narrow, wide[0], 0.1),
        lambda: rows.gated(wide, narrow),
        lambda: rows.add_to_floats(narrow, narrow),
    ):
        with pytest.raises(ValueError):
            wrong()
