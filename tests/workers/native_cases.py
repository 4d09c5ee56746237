"""Builds of the C++ kernels, and inputs that fill no tile."""

import platform
from functools import cache

import pytest
import torch

from tests.obvious import plain_model
from tests.tiny import SHARING_FAMILIES, save_tiny_model
from workers.native import library

each_build = [
    pytest.mark.skipif(
        platform.system() != "Linux" or torch.backends.cpu.get_cpu_capability() not in library._TARGETS,
        reason="the kernels need Linux and AVX2",
    ),
    pytest.mark.usefixtures("native_build"),
]
ODD_SIZES = {"hidden_size": 42, "intermediate_size": 75, "num_attention_heads": 6, "head_dim": 72}
SCALED_ROPE = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 512}


@cache
def built_for(width):
    """Without AVX-512, the compiler makes each wide vector of two narrow ones."""
    if width == 16 and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return library.Kernels(library.load(library.with_bfloat16(library._TARGETS["AVX512"])))
    return library.Kernels(library.load(f"-mavx2 -mfma -DWIDTH={width}"))


def whole_numbers(*shape, dtype=torch.float32):
    """Their products and sums are exact in float32, in any order."""
    return torch.randint(-9, 10, shape).to(dtype)


def layouts(matrix):
    count, size = matrix.shape
    wider = matrix.new_full((2 * count + 1, 2 * size + 1), torch.nan)
    even = matrix.new_full((count, 2 * size + 2), torch.nan)
    views = wider.clone()[1 : count + 1, 1 : size + 1], wider[1::2, 1::2], even[:, 1 : size + 1]
    return matrix, matrix.T.contiguous().T, *(view.copy_(matrix) for view in views)


def save_odd_model(path, model_type, **sizes):
    extra = {"attention_bias": True, "mlp_bias": True, "rope_parameters": SCALED_ROPE}
    windows = {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}
    settings = SHARING_FAMILIES[model_type] | ODD_SIZES | sizes | {"initializer_range": 0.1}
    model = plain_model(
        save_tiny_model(path, **settings | {"llama": extra, "qwen3": windows}.get(model_type, {}))
    )
    # Biases start at zero and norms at one, where leaving them out would not show.
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(path)
    return str(path)
