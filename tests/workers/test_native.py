"""The C++ kernels against torch and transformers, at sizes that fill no tile, for both vector widths."""

from functools import cache
from unittest.mock import Mock

import pytest
import torch
from torch.nn.functional import linear, rms_norm, silu
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests.engine_probe import generate
from tests.obvious import plain_model, relative_error
from tests.tiny import save_tiny_model
from tests.workers.native_cases import (
    NATIVE_STEP_MODEL_TYPES,
    each_build,
    layouts,
    save_odd_model,
    whole_numbers,
)
from tests.workers.test_attention import pack_of_shapes, under, visible_in
from tests.workers.test_rollout import assert_logprobs_match, make_engine, make_requests
from trainer.rollout.groups import GroupAssembler
from workers.model.attention import PackedAttention
from workers.model.layers.attention_kernels import Layer
from workers.model.layers.head import score_logits
from workers.native import logits, matmul, rows
from workers.native.products import few_rows_linear, gemm
from workers.requests import SamplingParams
from workers.rollout.torch_engine.native_step import has_native_step

pytestmark = each_build


@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1), (5, 3, 7), (6, 8, 32), (49, 289, 33), (103, 600, 601), (9, 1, 50), (0, 3, 2), (3, 0, 2)],
)
def test_a_matmul_in_every_layout(sizes):
    count, depth, columns = sizes
    left, right, start = (
        whole_numbers(count, depth),
        whole_numbers(depth, columns),
        whole_numbers(count, columns),
    )
    for left_view in layouts(left):
        for right_view in layouts(right):
            assert torch.equal(gemm(left_view, right_view), left @ right)
            assert torch.equal(gemm(left_view, right_view, into=start.clone()), start + left @ right)


def test_a_matmul_with_a_broadcast_gradient():
    right = whole_numbers(20, 9)
    for left in (torch.ones(1, 1), whole_numbers(1, 20), whole_numbers(13, 1)):
        assert torch.equal(gemm(left.expand(13, 20), right), left.expand(13, 20) @ right)


@pytest.mark.parametrize("count", [0, 1, 8, 9, 17, 24, 33, 40, 81])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 23), (64, 24), (33, 413)])
def test_few_rows(count, inputs, outputs):
    given, weight = whole_numbers(1, count, inputs), whole_numbers(outputs, inputs)
    for bias in (None, whole_numbers(outputs)):
        assert torch.equal(few_rows_linear(given, weight, bias), linear(given, weight, bias))


def test_a_rows_matmul_depends_on_neither_its_neighbours_nor_the_threads(monkeypatch):
    given, weight = torch.randn(41, 700), torch.randn(310, 700)
    expected = few_rows_linear(given, weight), gemm(given, weight.T)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert torch.equal(few_rows_linear(given[30:33], weight), expected[0][30:33])
    assert torch.equal(gemm(given[30:33], weight.T), expected[1][30:33])


@pytest.mark.parametrize("size", [1, 7, 16, 100])
def test_the_norm_and_its_gradients(size):
    hidden, weight, grad = torch.randn(2, 11, size), torch.randn(size), torch.randn(2, 11, size)
    expected, backward = torch.func.vjp(lambda *x: rms_norm(x[0], [size], x[1], 0.1), hidden, weight)
    output, factor = rows.normed(hidden, weight, 0.1)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(rows.norm_gradients(grad, hidden, weight, factor), backward(grad))


@pytest.mark.parametrize("size", [2, 10, 64, 72])
def test_the_rotation_and_its_gradient(size):
    (states, grad), (cosines, sines) = torch.randn(2, 2, 11, 3, size), torch.randn(2, 2, 11, size)
    expected, backward = torch.func.vjp(lambda x: apply_rotary_pos_emb(x, x, cosines, sines, 2)[0], states)
    torch.testing.assert_close(rows.rotated(states, cosines, sines, backward=False), expected)
    torch.testing.assert_close(rows.rotated(grad, cosines, sines, backward=True), *backward(grad))
    with pytest.raises(ValueError, match="cannot rotate"):
        rows.rotated(states, cosines[:1], sines[:1], backward=False)


def test_the_gate_and_its_gradients_over_the_whole_range():
    gate = torch.cat([torch.linspace(-120, 120, 10_001), torch.tensor([torch.nan, -1e30, 1e30])])
    up, grad = torch.randn_like(gate), torch.randn_like(gate)
    expected, backward = torch.func.vjp(lambda a, b: silu(a) * b, gate.double(), up.double())
    close = {"check_dtype": False, "equal_nan": True}
    torch.testing.assert_close(rows.gated(gate, up), expected, rtol=5e-7, atol=1e-30, **close)
    actual = rows.gate_gradients(grad, gate, up, True)
    torch.testing.assert_close(actual, (*backward(grad.double()), expected), rtol=2e-6, atol=1e-6, **close)


@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("vocabulary", [1, 7, 16, 1031, 151_936])
def test_scores_of_logits_and_their_gradient(vocabulary, with_entropy):
    output = 3 * torch.randn(6, vocabulary) + torch.tensor([0, 0, 0, 200, -200, 0])[:, None]
    targets, (by_chosen, by_entropy) = torch.randint(vocabulary, (6,)), torch.randn(2, 6)
    targets[0], targets[1], output[5, -1] = 0, vocabulary - 1, torch.nan
    output[0, 1:2] = -torch.inf
    expected, backward = torch.func.vjp(
        lambda x: score_logits(x, targets), output.double().clamp_min(-1e9) * 1.25
    )
    close = {"check_dtype": False, "equal_nan": True, "atol": 3e-6, "rtol": 3e-6}
    torch.testing.assert_close(logits.scores(output, targets, 1.25), torch.stack(expected, 1), **close)
    logits.into_gradient(output, targets, 1.25, by_chosen, by_entropy if with_entropy else None)
    (gradient,) = backward((by_chosen.double(), by_entropy.double() * with_entropy))
    torch.testing.assert_close(output[:5], gradient[:5], **close)
    assert output[5].isnan().all()


@pytest.mark.parametrize("window", [None, 3, 49, 130])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (2, 2, 10), (7, 1, 40)])
def test_attention_and_its_gradients(heads, kv_heads, size, window):
    pack = pack_of_shapes([(97, [50, 1, 2, 66]), (1, [3]), (48, [49])])
    visible = visible_in(pack, window)
    states = [
        torch.randn(len(visible), count, size, requires_grad=True) for count in (heads, *[kv_heads] * 2)
    ]
    output = PackedAttention(pack.segments, torch.device("cpu"))(Layer(0.3, window, None), *states)
    assert type(output.grad_fn).__name__ == "NativeAttentionBackward"
    expected, grad = under(visible, *(x.double() for x in states), 0.3).float(), torch.randn_like(output)
    torch.testing.assert_close(output, expected)
    actual, wanted = (torch.autograd.grad(x, states, grad) for x in (output, expected))
    torch.testing.assert_close(actual, wanted, atol=3e-5, rtol=1e-5)


@pytest.fixture(scope="module")
def odd_folder(tmp_path_factory):
    return cache(lambda model_type: save_odd_model(tmp_path_factory.mktemp(model_type), model_type))


@pytest.mark.parametrize("model_type", NATIVE_STEP_MODEL_TYPES)
def test_the_decode_step_returns_transformers_logprobs(odd_folder, model_type):
    engine = make_engine(odd_folder(model_type), end_ids=frozenset(range(2, 261, 40)))
    assert has_native_step(engine._policy)
    groups = generate(engine, make_requests((70, 1, 9)), SamplingParams(7, 40))
    assert_logprobs_match(groups, plain_model(odd_folder(model_type)), 1.0)


@pytest.mark.parametrize(("heads", "size"), [(2, 16), (10, 64), (14, 80)])
def test_the_decode_step_with_any_number_of_heads_to_a_kv_head(tmp_path, heads, size):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": 2, "head_dim": size}
    folder = save_odd_model(tmp_path, "qwen3", **sizes)
    engine = make_engine(folder, end_ids=frozenset())
    assert has_native_step(engine._policy)
    assert_logprobs_match(
        generate(engine, make_requests((70, 1)), SamplingParams(2, 20)), plain_model(folder), 1.0
    )


@pytest.mark.parametrize("settings", [{"hidden_act": "gelu"}, {"head_dim": 12}, {"model_type": "granite"}])
def test_a_model_that_the_step_does_not_know_goes_through_transformers(tmp_path, settings):
    folder = save_tiny_model(tmp_path, **settings)
    engine = make_engine(folder)
    assert not has_native_step(engine._policy)
    assert_logprobs_match(
        generate(engine, make_requests((9,)), SamplingParams(2, 5)), plain_model(folder), 1.0
    )


def test_the_step_follows_a_weight_that_moves_and_refuses_one_that_is_freed(model_folder):
    engine, requests, sampling = (
        make_engine(model_folder(), end_ids=frozenset()),
        make_requests(),
        SamplingParams(2, 9),
    )
    expected, weight = (
        generate(engine, requests, sampling),
        engine._policy.model.model.layers[1].mlp.up_proj.weight,
    )
    assembler = GroupAssembler(requests, sampling)
    engine.submit(assembler.requests)
    assembler.add(engine.step(3))
    old, weight.data = weight.data, weight.data.clone()
    old.fill_(torch.nan)
    assembler.add(engine.step(None))
    assert assembler.groups == expected
    engine.submit(assembler.requests)
    engine.step(3)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        engine.step(1)


def test_sizes_that_do_not_fit_are_refused_before_any_memory_is_read():
    attention = PackedAttention(pack_of_shapes([(5, [4])]).segments, torch.device("cpu"))
    for wrong in (
        lambda: gemm(torch.ones(2, 3), torch.ones(4, 2)),
        lambda: gemm(torch.ones(2, 3), torch.ones(3, 2), into=torch.ones(2, 1)),
        lambda: few_rows_linear(torch.ones(2, 3), torch.ones(4, 2)),
        lambda: rows.normed(torch.ones(2, 3), torch.ones(2), 0.1),
        lambda: rows.gated(torch.ones(2, 3), torch.ones(3)),
        lambda: logits.scores(torch.ones(2, 3), torch.tensor([0]), 1),
        lambda: logits.scores(torch.ones(2, 3), torch.tensor([0, 3]), 1),
        lambda: logits.into_gradient(torch.ones(1, 3), torch.tensor([-1]), 1, torch.ones(1), None),
        lambda: attention(Layer(1, None, None), torch.ones(8, 2, 8), *torch.ones(2, 7, 2, 8)),
    ):
        with pytest.raises(ValueError):
            wrong()


def test_the_heads_gradient_keeps_the_small_terms_of_a_large_vocabulary(monkeypatch):
    monkeypatch.setattr(matmul, "mkl_is_slow", lambda: True)
    grad, weight = -torch.randn(4, 151_936).mul(4).softmax(-1), 0.02 * torch.randn(151_936, 16) + 0.02
    grad[:, 5] += 1
    assert relative_error(matmul.matmul(grad, weight).double(), grad.double() @ weight.double()) < 2e-5


@pytest.mark.parametrize(
    ("amd", "dtype", "count", "kernel"),
    [
        (False, torch.float32, 64, "few_rows_linear"),
        (False, torch.float32, 65, None),
        (True, torch.float32, 128, "few_rows_linear"),
        (True, torch.float32, 129, "gemm"),
        (False, torch.bfloat16, 3, "few_rows_linear"),
        (False, torch.bfloat16, 129, "gemm"),
    ],
)
def test_which_kernel_a_layer_takes(monkeypatch, amd, dtype, count, kernel):
    monkeypatch.setattr(matmul, "mkl_is_slow", lambda: amd)
    spies = {name: Mock(wraps=getattr(matmul, name)) for name in ("few_rows_linear", "gemm")}
    for name, spy in spies.items():
        monkeypatch.setattr(matmul, name, spy)
    layer, given = torch.nn.Linear(20, 9, dtype=dtype), torch.randn(1, count, 20, dtype=dtype)
    expected = layer(given)
    matmul.use_fast_linear(layer)
    with torch.no_grad():
        actual = layer(given)
    torch.testing.assert_close(actual, expected)
    assert torch.equal(layer(given), actual)
    assert [name for name, spy in spies.items() if spy.called] == ([kernel] if kernel else [])
