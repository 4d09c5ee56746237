"""Small updates survive bfloat16, wherever trained weights are rounded."""

import zlib

import pytest
import torch

from workers.model.rounding import _BLOCK, add_offsets, rounded


def bfloat16_values(*shape):
    return (0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).bfloat16().float()


def with_offsets(name, weight, sign=1):
    add_offsets(name, weight := weight.clone(), sign)
    return weight


@pytest.mark.parametrize("update", [1e-6, -1e-5, 1e-3])
def test_an_update_is_kept_on_average(update):
    start = bfloat16_values(2 * _BLOCK + 5)
    moved = rounded("weight", start + update, torch.bfloat16).float() - start
    assert moved.mean().item() == pytest.approx(update, rel=0.02)


@pytest.mark.parametrize("last", [torch.float16, torch.bfloat16])
def test_an_update_is_kept_on_average_through_float16(last):
    start = bfloat16_values(_BLOCK)
    moved = rounded("weight", rounded("weight", start + 3e-6, torch.float16), last).float() - start
    assert moved.mean().item() == pytest.approx(3e-6, rel=0.03)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_stays_as_it_is(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).repeat(128)
    result = rounded("weight", values.float(), dtype)
    assert torch.equal(result.isnan(), values.isnan())
    assert torch.equal(result.view(torch.int16)[~values.isnan()], values.view(torch.int16)[~values.isnan()])


def test_offsets_come_off_exactly():
    masters = torch.cat([torch.randn(1000), torch.tensor([0.0, -0.0, 1e-40, torch.inf])])
    assert not torch.equal(stored := with_offsets("weight", masters, -1), masters)
    assert torch.equal(with_offsets("weight", stored), masters)


def test_offsets_follow_an_elements_index_and_not_its_place_in_memory():
    weight = bfloat16_values(30, 50)
    transposed = weight.T.contiguous().T
    add_offsets("weight", transposed)
    assert torch.equal(transposed, with_offsets("weight", weight))


def test_offsets_differ_between_weights_and_between_blocks():
    first, second = (with_offsets(name, torch.full((2, _BLOCK), 1.5)) for name in ("q_proj", "k_proj"))
    assert (torch.cat([first, second]).corrcoef() - torch.eye(4)).abs().max() < 0.01


def test_offsets_are_those_that_stored_checkpoints_were_trained_with():
    bits = with_offsets("model.norm.weight", torch.full((_BLOCK + 100,), 1.5))
    assert zlib.crc32(bits.numpy().tobytes()) == 21124927
