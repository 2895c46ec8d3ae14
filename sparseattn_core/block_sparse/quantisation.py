"""How 8-bit attention rounds its operands, in PyTorch. Each function gives values of its input's dtype.

Keys and values are first centred. Taking one vector from every key changes no weight, and one taken from every value
can be added to the output. Queries and keys are then rotated by a Hadamard matrix, which keeps their products and
spreads an outlier channel over all the others. The kernels also round the softmax weights to FP8, which this doesn't.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sparseattn_core.block_sparse.blocks import split_blocks
from sparseattn_core.block_sparse.kernels.constants import FP8_LIMIT, INT8_LIMIT, KEY_TILE, LEAST_VALUE_SCALE
from sparseattn_core.block_sparse.kernels.operands import hadamard
from sparseattn_core.precision import at_least_float32


def centre_of(x: Tensor, valid_mask: Tensor) -> Tensor:
    """(batch, heads, 1, head dim): the mean of a sample of the valid tokens."""
    sample = torch.arange(KEY_TILE, device=x.device) * x.shape[2] // KEY_TILE
    is_valid = valid_mask[:, None, sample, None]
    sums = at_least_float32(x.detach()[:, :, sample]).where(is_valid, 0).sum(2, keepdim=True)
    return (sums / is_valid.sum(2, keepdim=True).clamp(min=1)).to(x.dtype)


def _in_int8(x: Tensor, tile_size: int) -> Tensor:
    size = x.shape[3] & -x.shape[3]  # A head size that is no power of two is rotated in parts.
    rotation = torch.block_diag(*[hadamard(size, x.device, x.dtype)] * (x.shape[3] // size)) / size**0.5
    tiles = split_blocks(x @ rotation, tile_size, -2)
    scales = tiles.abs().amax((-2, -1), keepdim=True) / INT8_LIMIT + 1e-30
    return ((tiles / scales).round() * scales).flatten(2, 3)[:, :, : x.shape[2]] @ rotation.T


def _in_fp8(x: Tensor) -> Tensor:
    tiles = split_blocks(x, KEY_TILE, -2)
    scales = (tiles.abs().amax((-2, -1), keepdim=True) / FP8_LIMIT).clamp(min=LEAST_VALUE_SCALE)
    return ((tiles / scales).to(torch.float8_e4m3fn).to(x.dtype) * scales).flatten(2, 3)[:, :, : x.shape[2]]


def _rounded(x: Tensor, valid_mask: Tensor | None, centre: Tensor | float, rounding: Callable[..., Tensor]) -> Tensor:
    """It passes gradients as if it did nothing. Padding counts in no scale."""
    centred = at_least_float32(x.detach()) - centre
    centred = centred if valid_mask is None else centred.where(valid_mask[:, None, :, None], 0)
    with torch.autocast(x.device.type, enabled=False):
        return (x + (rounding(centred) - centred)).to(x.dtype)


def rounded_queries(q: Tensor) -> Tensor:
    """In int8, with a scale for each."""
    return _rounded(q, None, 0.0, lambda x: _in_int8(x, 1))


def rounded_keys(k: Tensor, valid_mask: Tensor, centre: Tensor) -> Tensor:
    """In int8, with a scale for each tile."""
    return _rounded(k, valid_mask, centre, lambda x: _in_int8(x, KEY_TILE))


def rounded_values(v: Tensor, valid_mask: Tensor, centre: Tensor) -> Tensor:
    """In FP8, with a scale for each tile. Its exponent makes a scale for each channel needless."""
    return _rounded(v, valid_mask, centre, _in_fp8)
