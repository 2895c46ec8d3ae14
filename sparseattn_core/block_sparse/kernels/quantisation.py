"""Queries, or keys less their centre, in 8 bits. Bound by memory. A program takes one tile of one head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparseattn_core.block_sparse.kernels import constants
from sparseattn_core.jit import cdiv, with_fast_launch

KEY_TILE, _LIMIT = tl.constexpr(constants.KEY_TILE), tl.constexpr(constants.INT8_LIMIT)


@with_fast_launch
@triton.jit(do_not_specialize=["seq_len"])
def _quantise_kernel(x, strides, centres, quantised, scales, seq_len, HEAD_DIM: tl.constexpr):
    head, batch = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    flat_head, coordinate = batch * tl.num_programs(1) + head, tl.arange(0, HEAD_DIM)[None, :]
    tile, lane = flat_head * tl.num_programs(0) + tl.program_id(0), tl.arange(0, KEY_TILE)[:, None]
    position = tl.program_id(0).to(tl.int64) * KEY_TILE + lane
    x += batch * strides[0] + head * strides[1] + position * strides[2] + coordinate
    values = tl.load(x, position < seq_len, other=0.0).to(tl.float32)
    if centres is None:
        scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True) / _LIMIT, 1e-30)
        tl.store(scales + flat_head * seq_len + position, scale, position < seq_len)
    else:
        values = tl.where(position < seq_len, values - tl.load(centres + flat_head * HEAD_DIM + coordinate), 0.0)
        scale = tl.maximum(tl.max(tl.abs(values)) / _LIMIT, 1e-30)
        tl.store(scales + tile, scale)
    tl.store(
        quantised + (tile * KEY_TILE + lane) * HEAD_DIM + coordinate, tl.floor(values * (1 / scale) + 0.5).to(tl.int8)
    )


def quantise(x: Tensor, seq_len: int, centres: Tensor | None) -> tuple[Tensor, Tensor]:
    """The first `seq_len` as int8, filled up with zeros to whole tiles, and their scales.

    Keys have `centres`, and a scale for each tile. Queries have None, and a scale each.
    """
    (batch, num_heads, _, head_dim), tiles = x.shape, cdiv(seq_len, KEY_TILE.value)
    quantised = x.new_empty(batch, num_heads, tiles * KEY_TILE.value, head_dim, dtype=torch.int8)
    scales = x.new_empty(batch, num_heads, seq_len if centres is None else tiles, dtype=torch.float32)
    centres = None if centres is None else centres.contiguous()
    _quantise_kernel[tiles, num_heads, batch](x, x.stride()[:3], centres, quantised, scales, seq_len, HEAD_DIM=head_dim)
    return quantised, scales
