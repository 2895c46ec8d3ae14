"""Queries, keys and values as the kernels multiply them. It imports no Triton, so the PyTorch path can use it too."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Operands(NamedTuple):
    """Those of the tokens, or the means of their groups. Only 8-bit ones have the last three fields."""

    q: Tensor  # (batch, heads, tokens, head dim). Groups that need no mean queries have their keys here.
    k: Tensor
    v: Tensor  # In FP8 each tile is transposed: (batch, heads, tiles × head dim, KEY_TILE).
    query_scales: Tensor | None = None  # (batch, heads, tokens)
    tile_scales: Tensor | None = None  # (batch, heads, tiles, 2): of the keys, and of the values.
    centres: Tensor | None = None  # (batch, heads, 2, head dim), in the model's dtype: taken from keys and FP8 values.

    @property
    def dtype(self) -> torch.dtype:
        """The model's."""
        return (self.q if self.centres is None else self.centres).dtype

    @property
    def has_fp8_values(self) -> bool:
        return self.v.dtype == torch.float8_e4m3fn


class Groups(NamedTuple):
    means: Operands  # Filled up with empty groups to whole tiles.
    log2_counts: Tensor  # (batch, groups)


def in_memory_of(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A contiguous tensor that overwrites `x`, which has as many elements and no gaps between them."""
    return x.as_strided([x.numel()], [1]).view(shape)


@functools.cache
def hadamard(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Signs, in orthogonal columns. `size` is a power of two."""
    with torch.inference_mode(False):
        signs = torch.tensor([[1, 1], [1, -1]], dtype=dtype)
        return functools.reduce(torch.kron, [signs] * (size.bit_length() - 1), signs[:1, :1]).to(device)
