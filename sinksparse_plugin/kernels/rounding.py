"""Queries, or keys less their centre, in 8 bits. Bound by memory. A program takes one tile of one head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sinksparse_plugin.kernels import constants
from sparseattn_core.jit import with_fp_fusion

KEY_TILE, _LIMIT = tl.constexpr(constants.KEY_TILE), tl.constexpr(constants.INT8_LIMIT)


@with_fp_fusion
@triton.jit(do_not_specialize=["rows"])
def _round_kernel(x, strides, centres, digits, steps, rows, HEAD: tl.constexpr):
    head, batch = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    own, coordinate = batch * tl.num_programs(1) + head, tl.arange(0, HEAD)[None, :]
    tile, lane = own * tl.num_programs(0) + tl.program_id(0), tl.arange(0, KEY_TILE)[:, None]
    row = tl.program_id(0).to(tl.int64) * KEY_TILE + lane
    x += batch * strides[0] + head * strides[1] + row * strides[2] + coordinate
    values = tl.load(x, row < rows, other=0.0).to(tl.float32)
    if centres is None:
        step = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True) / _LIMIT, 1e-30)
        tl.store(steps + own * rows + row, step, row < rows)
    else:
        values = tl.where(row < rows, values - tl.load(centres + own * HEAD + coordinate), 0.0)
        step = tl.maximum(tl.max(tl.abs(values)) / _LIMIT, 1e-30)
        tl.store(steps + tile, step)
    tl.store(digits + (tile * KEY_TILE + lane) * HEAD + coordinate, tl.floor(values * (1 / step) + 0.5).to(tl.int8))


def round_rows(x: Tensor, rows: int, centres: Tensor | None) -> tuple[Tensor, Tensor]:
    """The first `rows` as int8, filled up with zeros to whole tiles, and their steps.

    Keys have `centres`, and a step for each tile. Queries have None, and a step each.
    """
    (batch, heads, _, size), tiles = x.shape, triton.cdiv(rows, KEY_TILE.value)
    digits = x.new_empty(batch, heads, tiles * KEY_TILE.value, size, dtype=torch.int8)
    steps = x.new_empty(batch, heads, rows if centres is None else tiles, dtype=torch.float32)
    centres = None if centres is None else centres.contiguous()
    _round_kernel[tiles, heads, batch](x, x.stride()[:3], centres, digits, steps, rows, HEAD=size)
    return digits, steps
