"""Tile shapes, and the tensor descriptors that load them."""

import functools

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sparseattn_core.block_sparse.kernels.operands import Operands

KEYS = 64  # In a tile. Its queries are a block's.
# Other cards time these at first use. Each fits the 99 KB of shared memory that every card since Ampere has.
OTHER_TILES = [triton.Config({}, num_warps=warps, num_stages=stages) for warps, stages in ((8, 2), (8, 3), (4, 3))]


@functools.cache
def hopper_tile(block_size: int, is_fp8: bool) -> triton.Config:
    """Two fit on a multiprocessor, so that one's softmax hides behind the other's matrix products.

    FP8 has a second accumulator, for which four warps have the registers only with blocks of 64.
    """
    return triton.Config({}, num_warps=block_size // 16 if is_fp8 else 4, num_stages=2)


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    """The interpreter counts as Hopper, so that it runs the tiles that are benchmarked."""
    if arch := triton.knobs.runtime.override_arch:
        return divmod(int(arch.removeprefix("sm")), 10)
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)


def is_hopper(device: torch.device) -> bool:
    return _capability(device)[0] == 9


def has_fp8(device: torch.device) -> bool:
    """Ampere has none, and multiplies only the queries and keys in 8 bits."""
    return _capability(device) >= (8, 9)


@functools.cache
def count_multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def aligned(x: Tensor) -> Tensor:
    """`x`, copied only if a descriptor can't address it. Transposed and sliced views usually pass."""
    steps = [x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:-1])]
    if x.stride(-1) == 1 and all(step > 0 and step % 16 == 0 for step in steps):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def token_descriptor(x: Tensor, num_tokens: int) -> TensorDescriptor:
    """Loads `num_tokens` tokens of one head of an aligned (batch, heads, tokens, head dim), with zeros past the end."""
    return TensorDescriptor.from_tensor(x, [1, 1, num_tokens, x.shape[-1]])


def key_descriptors(operands: Operands, num_keys: int) -> tuple[TensorDescriptor, TensorDescriptor]:
    """For a tile of keys, and for their values."""
    keys = token_descriptor(operands.k, num_keys)
    if operands.has_fp8_values:
        return keys, TensorDescriptor.from_tensor(operands.v, [1, 1, operands.k.shape[3], num_keys])
    return keys, token_descriptor(operands.v, num_keys)
