"""Round float32 weights to bfloat16 or float16 without bias.

Training starts on 16-bit values, and most updates are far below the step between two of those. Rounding
to the nearest would send them all back to the start. So each element is first moved by a fixed offset of
less than half a step: its rounded value then changes with a probability that is proportional to the update.

The offsets depend only on a weight's name and the element's index in the whole tensor. An export rebuilds
the validated policy from them, so they are part of the checkpoint format and must never change.
"""

import hashlib
import math
import zlib
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

_BLOCK = 2**22
# The bits of a float32 that each drops.
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}


def rounded(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a whole weight to `dtype`, without bias. Values that `dtype` holds stay as they are."""
    if DROPPED_BITS.get(dtype, 0) > DROPPED_BITS.get(weight.dtype, 0):
        weight = weight.detach().to(torch.float32, copy=True)
        add_offsets(name, weight, dtype=dtype)
    return weight.to(dtype)


def add_offsets(name: str, weight: Tensor, sign: int = 1, dtype: torch.dtype = torch.bfloat16) -> None:
    """Add `dtype`'s offsets to a float32 weight, or to this rank's shard of it, in place.

    They are added to the bits as integers, so `sign=-1` takes them off exactly.
    """
    local, start = weight.detach(), 0
    if isinstance(local, DTensor):
        # FSDP and expert parallelism both leave a rank one run of whole rows.
        (shard,) = local.__create_chunk_list__()
        local, start = local.to_local(), shard.offsets[0] * math.prod(weight.shape[1:])
    values, table = local.contiguous().view(-1), _table(local.device, DROPPED_BITS[dtype])
    done = 0
    while done < len(values):
        block, index = divmod(start + done, _BLOCK)
        chunk = values[done : done + _BLOCK - index]
        first = zlib.crc32(f"{name} {block}".encode()) % _BLOCK + index
        # An offset would turn a zero or an infinity into a NaN.
        magnitude = chunk.abs()
        is_normal = (magnitude >= 2.0**-126) & (magnitude < 2.0**127)
        chunk.view(torch.int32).add_(table[first : first + len(chunk)] * is_normal, alpha=sign)
        done += len(chunk)
    if not local.is_contiguous():
        local.copy_(values.view(local.shape))


@cache
def _table(device: torch.device, bits: int) -> Tensor:
    """Offsets for two blocks, from a hash, since torch's generators differ by device and version."""
    offsets = np.frombuffer(hashlib.shake_128(b"cohort").digest(4 * _BLOCK), "<i2")
    # Fewer bits are the lowest, so that a second rounding, to bfloat16, does not follow the first.
    offsets = offsets << (16 - bits) >> (16 - bits)
    # Exactly half a step would be a tie.
    return torch.from_numpy(offsets.clip(1 - 2 ** (bits - 1))).to(device)
