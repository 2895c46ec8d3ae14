"""Tile shapes, and the tensor descriptors that load them."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def _is_hopper(device: torch.device) -> bool:
    """The interpreter counts as one, so that it runs the tiles that are benchmarked."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


def attention_tile(device: torch.device, block_size: int) -> Tile:
    """On Hopper, the largest tile of which two fit on a multiprocessor: one's softmax hides behind the other's
    matrix products. Elsewhere, one that fits the 99 KB of shared memory that every card since Ampere has."""
    return Tile(block_size if _is_hopper(device) else 64, 64, 4, 2)


def aligned(x: Tensor) -> Tensor:
    """`x`, copied only if a descriptor can't address it. Transposed and sliced views usually pass."""
    steps = [x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:-1])]
    if x.stride(-1) == 1 and all(step > 0 and step % 16 == 0 for step in steps):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def row_descriptor(x: Tensor, rows: int) -> TensorDescriptor:
    """Loads `rows` tokens of one head of an aligned (batch, heads, tokens, head size), with zeros past the end."""
    return TensorDescriptor.from_tensor(x, [1, 1, rows, x.shape[-1]])
