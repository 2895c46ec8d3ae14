"""Tile shapes, and the tensor descriptors that load them."""

import functools

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

KEYS = 64  # In a tile. Its queries are a block's.
# Two of these fit on a multiprocessor, so that one's softmax hides behind the other's matrix products.
HOPPER_TILE = triton.Config({}, num_warps=4, num_stages=2)
# Other cards time these at first use. Each fits the 99 KB of shared memory that every card since Ampere has.
OTHER_TILES = [triton.Config({}, num_warps=warps, num_stages=stages) for warps, stages in ((8, 2), (8, 3), (4, 3))]


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """The interpreter counts as one, so that it runs the tiles that are benchmarked."""
    if arch := triton.knobs.runtime.override_arch:
        return arch == "sm90"
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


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
