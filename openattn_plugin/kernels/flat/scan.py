"""Step 3: a 16-bit score for every row and query head.

Bound by reading the codes, once for each KV head. Four rows of codes make one line of an int8 product with a
block-diagonal matrix of the query heads' weights, so that every column of the result is a score. The weights take two
int8 digits. Each tile's best score is kept too, so that the top rows can be found without a second scan.
"""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from openattn_plugin.kernels import constants
from openattn_plugin.kernels.flat.join import project
from openattn_plugin.kernels.flat.shapes import CODE_RANK, NO_SCORE, ROW_TILE, load_query
from openattn_plugin.kernels.shapes import load_layout
from sparseattn_core.jit import with_fp_fusion

if TYPE_CHECKING:
    from openattn_plugin.ops.flat.codebook import FlatCodebook
    from openattn_plugin.ops.flat.index import FlatIndex
    from openattn_plugin.ops.storage import Storage

_WEIGHT_SUM, _SCORE_SHIFT = tl.constexpr(constants.WEIGHT_SUM), tl.constexpr(constants.SCORE_SHIFT)
_PROGRAMS = 2048  # Enough to fill any GPU. Beyond that, a program takes several tiles for one load of the weights.
_LAUNCH = {"num_warps": 4, "num_stages": 3}


@with_fp_fusion
@triton.jit
def _weights_kernel(q, basis, code_step, weights, GROUP: tl.constexpr, SIZE: tl.constexpr):
    head, digit = tl.program_id(0).to(tl.int64), tl.arange(0, CODE_RANK)
    own = project(load_query(q, head, 1.0, SIZE), basis, head // GROUP, SIZE, CODE_RANK)
    own *= tl.load(code_step + head // GROUP * CODE_RANK + digit)
    own = own / tl.maximum(tl.sum(tl.abs(own), 0), 1e-30) * _WEIGHT_SUM
    tl.store(weights + head * CODE_RANK + digit, tl.where(tl.abs(own) <= 2 * _WEIGHT_SUM, tl.floor(own + 0.5), 0.0))


@with_fp_fusion
@triton.jit(do_not_specialize=["tiles_each"])
def _scan_kernel(
    weights, codes, length, layouts, scores, tile_bests, capacity, tiles_each,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr,
):  # fmt: skip
    first_tile, kv_head = tl.program_id(0) * tiles_each, tl.program_id(1).to(tl.int64)
    _, _, _, recent, first_member = load_layout(layouts, kv_head // KV_HEADS)
    rows = tl.load(length).to(tl.int32)
    line, byte, column = tl.arange(0, ROW_TILE // 4), tl.arange(0, 4 * CODE_RANK), tl.arange(0, 4 * PADDED_GROUP)
    head, is_head = (kv_head * GROUP + column // 4)[None, :], (column // 4 < GROUP)[None, :]
    on_diagonal = is_head & (byte[:, None] // CODE_RANK == column[None, :] % 4)
    matrix = tl.load(weights + head * CODE_RANK + byte[:, None] % CODE_RANK, on_diagonal, other=0)
    high, low = (matrix >> 7).to(tl.int8), (matrix & 127).to(tl.int8)
    member = tl.arange(0, PADDED_GROUP)
    own_bests = tile_bests + (kv_head * GROUP + member) * (capacity // ROW_TILE)

    for tile in range(first_tile, tl.minimum(first_tile + tiles_each, tl.cdiv(rows, ROW_TILE))):
        own_codes = codes + (kv_head * capacity + tile * ROW_TILE) * CODE_RANK
        lines = tl.load(own_codes + line[:, None] * 4 * CODE_RANK + byte[None, :])
        score = (tl.dot(lines, high, out_dtype=tl.int32) * 128 + tl.dot(lines, low, out_dtype=tl.int32)) >> _SCORE_SHIFT
        position = tile * ROW_TILE + line[:, None] * 4 + column[None, :] % 4
        score = tl.where((position >= first_member) & (position < rows - recent), score, NO_SCORE)
        tl.store(scores + head * capacity + position, score, is_head)
        tl.store(own_bests + tile, tl.max(tl.max(score, 0).reshape(PADDED_GROUP, 4), 1), member < GROUP)


def scan(q: Tensor, storage: "Storage", codebook: "FlatCodebook", index: "FlatIndex") -> tuple[Tensor, Tensor]:
    """int16 scores (batch, heads, capacity) and the best of each tile. Tiles past the length are left unwritten."""
    (batch, heads, size), (_, kv_heads, capacity, rank) = q.shape, index.codes.shape
    group, tiles = heads // kv_heads, capacity // ROW_TILE.value
    weights = q.new_empty(batch, heads, rank, dtype=torch.int32)
    scores, tile_bests = (q.new_empty(batch, heads, n, dtype=torch.int16) for n in (capacity, tiles))
    _weights_kernel[(batch * heads,)](q, codebook.basis, codebook.code_step, weights, GROUP=group, SIZE=size)
    tiles_each = triton.cdiv(batch * kv_heads * tiles, _PROGRAMS)
    _scan_kernel[triton.cdiv(tiles, tiles_each), batch * kv_heads](
        weights, index.codes, storage.device_length, index.layouts, scores, tile_bests, capacity, tiles_each,
        KV_HEADS=kv_heads, GROUP=group, PADDED_GROUP=max(triton.next_power_of_2(group), 4), **_LAUNCH,
    )  # fmt: skip
    return scores, tile_bests
