"""The decoder's joined and packed layers give what the layers themselves give."""

import pytest
import torch
from torch import nn

from workers.native import matmul
from workers.rollout.torch_engine.projections import prepared_for_decoding

pytestmark = pytest.mark.skipif(
    not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="torch has no oneDNN"
)


@pytest.mark.parametrize("biased", ["", "qkvo", "q"])
@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.inference_mode()
def test_any_number_of_rows(monkeypatch, torch_kernels, dtype, rows, biased):
    if dtype == torch.bfloat16 and not matmul.cpu_has_bfloat16():
        pytest.skip("this CPU has no bfloat16")
    monkeypatch.setattr(matmul, "mkl_is_slow", lambda: True)
    sizes = {"q": 32, "k": 8, "v": 8, "o": 24}
    layers = nn.ModuleDict(
        {f"{name}_proj": nn.Linear(24, size, name in biased, dtype=dtype) for name, size in sizes.items()}
    )
    inputs = [torch.randn(1, count, 24, dtype=dtype) for count in (1, 4, 5, 8, 13, 16, 17, 100)]
    expected = [[layer(own) for layer in layers.values()] for own in inputs]
    with prepared_for_decoding([layers], rows):
        assert all("forward" in vars(layer) for layer in layers.values())
        torch.testing.assert_close([[layer(own) for layer in layers.values()] for own in inputs], expected)
        # Out of turn, a layer still gives its own input's result.
        layers.q_proj(inputs[0])
        torch.testing.assert_close(layers.k_proj(inputs[1]), expected[1][1])
        torch.testing.assert_close(layers.k_proj(inputs[1]), expected[1][1])
    layers.v_proj.weight.zero_()
    assert layers.v_proj(inputs[3]).std(1).max() == 0
