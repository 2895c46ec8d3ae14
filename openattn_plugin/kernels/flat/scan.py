"""Step 3: a 16-bit score for every token and query head.

Bound by reading the codes, once for each KV head. Four tokens' codes make one line of an int8 product with a
block-diagonal matrix of the query heads' weights, so that every column of the result is a score. The weights take two
int8 halves. Each tile's best score is kept too, so that the top tokens can be found without a second scan.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from openattn_plugin.kernels import constants
from openattn_plugin.kernels.addressing import load_layout
from openattn_plugin.kernels.flat.join import project
from openattn_plugin.kernels.flat.shapes import CODE_RANK, NO_SCORE, TOKEN_TILE, IndexTensors, load_query
from sparseattn_core.jit import with_fp_fusion

_WEIGHT_SUM, _SCORE_SHIFT = tl.constexpr(constants.WEIGHT_SUM), tl.constexpr(constants.SCORE_SHIFT)
_PROGRAMS = 2048  # Enough to fill any GPU. Beyond that, a program takes several tiles for one load of the weights.
_LAUNCH = {"num_warps": 4, "num_stages": 3}


@with_fp_fusion
@triton.jit
def _weights_kernel(q, basis, code_step, weights, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr):
    head, code_axis = tl.program_id(0).to(tl.int64), tl.arange(0, CODE_RANK)
    projected = project(load_query(q, head, 1.0, HEAD_DIM), basis, head // GROUP, HEAD_DIM, CODE_RANK)
    projected *= tl.load(code_step + head // GROUP * CODE_RANK + code_axis)
    projected = projected / tl.maximum(tl.sum(tl.abs(projected), 0), 1e-30) * _WEIGHT_SUM
    tl.store(
        weights + head * CODE_RANK + code_axis,
        tl.where(tl.abs(projected) <= 2 * _WEIGHT_SUM, tl.floor(projected + 0.5), 0.0),
    )


@with_fp_fusion
@triton.jit(do_not_specialize=["tiles_each"])
def _scan_kernel(
    weights, codes, seq_lens, layouts, scores, tile_bests, capacity, tiles_each,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr,
):  # fmt: skip
    first_tile, kv_head = tl.program_id(0) * tiles_each, tl.program_id(1).to(tl.int64)
    _, _, _, recent, first_member = load_layout(layouts, kv_head // KV_HEADS)
    seq_len = tl.load(seq_lens + kv_head // KV_HEADS)
    line, byte, column = tl.arange(0, TOKEN_TILE // 4), tl.arange(0, 4 * CODE_RANK), tl.arange(0, 4 * PADDED_GROUP)
    head, is_head = (kv_head * GROUP + column // 4)[None, :], (column // 4 < GROUP)[None, :]
    on_diagonal = is_head & (byte[:, None] // CODE_RANK == column[None, :] % 4)
    matrix = tl.load(weights + head * CODE_RANK + byte[:, None] % CODE_RANK, on_diagonal, other=0)
    high, low = (matrix >> 7).to(tl.int8), (matrix & 127).to(tl.int8)
    member = tl.arange(0, PADDED_GROUP)
    head_bests = tile_bests + (kv_head * GROUP + member) * (capacity // TOKEN_TILE)

    for tile in range(first_tile, tl.minimum(first_tile + tiles_each, tl.cdiv(seq_len, TOKEN_TILE))):
        tile_codes = codes + (kv_head * capacity + tile * TOKEN_TILE) * CODE_RANK
        lines = tl.load(tile_codes + line[:, None] * 4 * CODE_RANK + byte[None, :])
        score = (tl.dot(lines, high, out_dtype=tl.int32) * 128 + tl.dot(lines, low, out_dtype=tl.int32)) >> _SCORE_SHIFT
        position = tile * TOKEN_TILE + line[:, None] * 4 + column[None, :] % 4
        score = tl.where((position >= first_member) & (position < seq_len - recent), score, NO_SCORE)
        tl.store(scores + head * capacity + position, score, is_head)
        tl.store(head_bests + tile, tl.max(tl.max(score, 0).reshape(PADDED_GROUP, 4), 1), member < GROUP)


def scan(q: Tensor, index: IndexTensors, seq_lens: Tensor) -> tuple[Tensor, Tensor]:
    """int16 scores (batch, heads, capacity) and the best of each tile. Tiles past the length are left unwritten."""
    (batch_size, num_heads, head_dim), (_, num_kv_heads, capacity, rank) = q.shape, index.codes.shape
    group, tiles = num_heads // num_kv_heads, capacity // TOKEN_TILE.value
    weights = q.new_empty(batch_size, num_heads, rank, dtype=torch.int32)
    scores, tile_bests = (q.new_empty(batch_size, num_heads, n, dtype=torch.int16) for n in (capacity, tiles))
    _weights_kernel[(batch_size * num_heads,)](q, index.basis, index.code_step, weights, GROUP=group, HEAD_DIM=head_dim)
    tiles_each = triton.cdiv(batch_size * num_kv_heads * tiles, _PROGRAMS)
    _scan_kernel[triton.cdiv(tiles, tiles_each), batch_size * num_kv_heads](
        weights, index.codes, seq_lens, index.layouts, scores, tile_bests, capacity, tiles_each,
        KV_HEADS=num_kv_heads, GROUP=group, PADDED_GROUP=max(triton.next_power_of_2(group), 4), **_LAUNCH,
    )  # fmt: skip
    return scores, tile_bests
