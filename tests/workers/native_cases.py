"""Builds of the C++ kernels, and inputs that fill no tile."""

import platform
import shlex
import zlib
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.obvious import plain_model
from tests.tiny import SHARING_FAMILIES, save_tiny_model
from workers.model.families import MODEL_FAMILIES
from workers.native import library

NATIVE_STEP_MODEL_TYPES = [name for name, family in MODEL_FAMILIES.items() if family.native_decode]

each_build = [
    pytest.mark.skipif(
        platform.system() != "Linux" or torch.backends.cpu.get_cpu_capability() not in library._TARGETS,
        reason="the kernels need Linux and AVX2",
    ),
    pytest.mark.usefixtures("native_build"),
]
# Kinds of build, each with a number of threads. Those on AMX's tiles differ only in bfloat16.
BUILDS, TILED_BUILDS = [("narrow", 1), ("narrow", 3), ("wide", 2)], [("tiles", 1), ("tiles", 3)]
build_name = "{0[0]}, {0[1]} threads".format
ODD_SIZES = {"hidden_size": 42, "intermediate_size": 75, "num_attention_heads": 6, "head_dim": 72}
SCALED_ROPE = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 512}


@cache
def built_for(kind):
    """Without AVX-512, the compiler makes each wide vector of two narrow ones. AMX is then emulated too."""
    has_avx512, has_tiles = torch.backends.cpu.get_cpu_capability() == "AVX512", kind == "tiles"
    if kind == "narrow":
        return library.Kernels(library.load("-mavx2 -mfma -DWIDTH=8"))
    target = library._TARGETS["AVX512"] if has_avx512 else "-mavx2 -mfma -DWIDTH=16"
    flags = library.bfloat16_extensions(target).split()
    if not has_tiles:
        flags = [flag for flag in flags if flag != "-DHAS_TILES"]
    elif "-DHAS_TILES" not in flags:
        emulation = Path(__file__).with_name("emulated_tiles.h")
        # A build is kept under a hash of its flags, which must change with this file.
        version = f"-DEMULATION={zlib.crc32(emulation.read_bytes())}"
        flags += ["-DHAS_TILES", version, "-include", shlex.quote(str(emulation))]
    return library.Kernels(library.load(" ".join([target, *flags])), has_tiles=has_tiles)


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
