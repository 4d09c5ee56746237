"""Each attention kernel against one dense mask, and the memory that it keeps."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.obvious import random_groups
from workers.model.attention import PackedAttention
from workers.model.layers import attention_kernels as kernels
from workers.model.layers.attention_kernels import Layer
from workers.packing import Pack

SHAPES = [(11, [7, 1, 12, 2]), (1, [3, 9]), (4, [8]), (300, [280, 3])]


def pack_of_shapes(shapes):
    pack = Pack()
    for group in random_groups(shapes):
        pack.add(group.prompt_ids, group.responses)
    return pack


def random_states(tokens, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(tokens, h, 16, generator=generator).to(device, dtype).requires_grad_() for h in (4, 2, 2)
    ]


def under(visible, query, key, value, scale, softcap=None, sinks=None, with_log_sums=False):
    key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    scores = scores.masked_fill(~visible, -torch.inf)
    log_sums = scores.logsumexp(-1) if sinks is None else scores.logsumexp(-1).logaddexp(sinks[:, None])
    output = torch.einsum("hqk,khd->qhd", (scores - log_sums[..., None]).exp(), value)
    return (output, log_sums.detach()) if with_log_sums else output


def visible_in(pack, window):
    positions = torch.tensor(pack.positions)
    visible = torch.zeros(len(positions), len(positions), dtype=torch.bool)
    for segment in pack.segments:
        for token in segment.tokens:
            visible[token, [*segment.prefix, *range(segment.tokens.start, token + 1)]] = True
    if window:
        visible &= positions[:, None] - positions < window
    return visible


def assert_as_a_dense_mask(layer, device="cpu", dtype=torch.float32, tolerance=2e-5):
    pack = pack_of_shapes(SHAPES)
    visible = visible_in(pack, layer.window)
    if layer.chunk:
        chunks = torch.tensor(pack.positions) // layer.chunk
        visible &= chunks[:, None] == chunks
    states = random_states(len(visible), dtype, device)
    if layer.sinks is not None:
        states.append(layer.sinks.to(device, dtype).requires_grad_())
        layer = replace(layer, sinks=states[-1])
    exact = [tensor.detach().cpu().float().requires_grad_() for tensor in states]
    actual = PackedAttention(pack.segments, torch.device(device))(layer, *states[:3]).cpu().float()
    expected = under(visible, *exact[:3], layer.scale, layer.softcap, *exact[3:])
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    grad = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1))
    for ours, theirs in zip(
        torch.autograd.grad(actual, states, grad), torch.autograd.grad(expected, exact, grad), strict=True
    ):
        torch.testing.assert_close(ours.cpu().float(), theirs, atol=5 * tolerance, rtol=tolerance)


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("window", [None, 1, 4, 290, 1000])
def test_float32_and_its_gradient(window, softcap, device):
    assert_as_a_dense_mask(Layer(0.3, window, softcap), device)


@pytest.mark.parametrize("window", [None, 1, 4, 290, 1000])
def test_float32_on_torchs_cpu_kernels(window, torch_kernels):
    assert_as_a_dense_mask(Layer(0.3, window, None))


@pytest.mark.parametrize("window", [None, 1, 4, 100])
@pytest.mark.usefixtures("with_and_without_our_kernels")
def test_bfloat16_and_its_gradient(window, device):
    """On a GPU this is the variable-length kernel, where a window that is off by one would show."""
    assert_as_a_dense_mask(Layer(0.3, window, None), device, torch.bfloat16, 0.03)


@pytest.mark.parametrize("reach", [{"window": 4}, {"chunk": 1}, {"chunk": 5}, {"chunk": 300}, {}], ids=str)
@pytest.mark.usefixtures("with_and_without_our_kernels")
def test_sinks_and_chunks(reach, device):
    assert_as_a_dense_mask(Layer(0.3, sinks=torch.tensor([-1.0, 0, 2, 5]), **reach), device)


def as_documented(
    query,
    key,
    value,
    query_starts,
    key_starts,
    longest_query,
    longest_key,
    scale,
    window,
    softcap=None,
    aux=False,
):
    """What both variable-length kernels promise: each sequence alone, its window aligned at the end."""
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
    assert (longest_query, longest_key) == (query_starts.diff().max(), key_starts.diff().max())
    outputs = []
    for (a, b), (c, d) in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        ahead = torch.arange(d - c) - (torch.arange(b - a) + (d - c) - (b - a))[:, None]
        visible = ((window[0] < 0) | (ahead >= -window[0])) & ((window[1] < 0) | (ahead <= window[1]))
        outputs.append(under(visible, query[a:b], key[c:d], value[c:d], scale, softcap, with_log_sums=True))
    rows, log_sums = zip(*outputs, strict=True)
    return (torch.cat(rows), torch.cat(log_sums, dim=1)) if aux else torch.cat(rows)


@pytest.mark.parametrize("window", [None, 1, 4, 290])
@pytest.mark.parametrize("kernel", ["flash-attn", "torch", "torch 2.11"])
def test_the_arguments_for_a_gpus_kernel(monkeypatch, torch_kernels, kernel, window):
    """Stand-ins prove our boundaries, windows and repeated keys. They say nothing of the kernels."""

    def flash(*states, softmax_scale, causal, window_size, softcap, return_attn_probs=False):
        return as_documented(
            *states,
            softmax_scale,
            (window_size[0], 0 if causal else window_size[1]),
            softcap,
            return_attn_probs,
        )

    def varlen(*states, scale, window_size, return_aux=None, **grouped):
        assert grouped == ({"enable_gqa": True} if kernel == "torch" else {})
        assert [tensor.shape[1] for tensor in states[:3]] == [4, 2, 2]
        return as_documented(*states, scale, window_size, aux=return_aux and return_aux.lse)

    monkeypatch.setattr(kernels, "has_merging_kernel", lambda *_: False)
    monkeypatch.setattr(kernels, "has_varlen_kernel", lambda *_: True)
    monkeypatch.setattr(kernels, "attend_masked", None)
    monkeypatch.setattr(kernels, "flash_attn_kernel", lambda: flash if kernel == "flash-attn" else None)
    monkeypatch.setattr(kernels, "varlen_attn", varlen)
    monkeypatch.setattr(kernels, "_TAKES_GROUPED_QUERIES", kernel == "torch")
    assert_as_a_dense_mask(Layer(0.3, window, 1.5 if kernel == "flash-attn" else None))
    assert_as_a_dense_mask(Layer(0.3, window, sinks=torch.tensor([-1.0, 0, 2, 5])))
    assert_as_a_dense_mask(Layer(0.3, chunk=window))


@pytest.mark.parametrize("layer", [Layer(0.3, None, None), Layer(0.3, 300, None), Layer(0.3, None, 2.0)])
def test_what_the_backward_pass_keeps_is_linear_in_the_length(layer):
    def kept(length):
        storages, pack = {}, pack_of_shapes([(length, [length + 1] * 2)])

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            output = PackedAttention(pack.segments, torch.device("cpu"))(layer, *random_states(3 * length))
        assert output.requires_grad
        return sum(storages.values())

    assert kept(1200) == 4 * kept(300)
