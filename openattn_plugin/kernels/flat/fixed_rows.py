"""The rows that are read before any quota: the sink, the recent rows, and the top rows of the scan.

Bound by latency. A program takes one head. The top rows lie in the tiles with the best scores, so only those are
searched. A score and its place share one int32, which makes ties go to the earlier position.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.flat.gate import error_gate, load_sums
from openattn_plugin.kernels.flat.shapes import NO_SCORE, ROW_TILE, TOP_SLOTS, load_query
from openattn_plugin.kernels.shapes import load_layout, load_rows
from sparseattn_core.jit import with_fp_fusion

_LAST_PLACE = tl.constexpr(2**16 - 1)


@triton.jit
def _best_places(scores, places, count):
    """The places of the `count` best scores, best first, with -1 in the slots that are left."""
    ranked = scores.to(tl.int32) * (_LAST_PLACE + 1) + (_LAST_PLACE - places)
    best_places, ceiling = tl.full([TOP_SLOTS], -1, tl.int32), tl.full([], 2**31 - 1, tl.int32)
    for slot in range(count):
        ceiling = tl.max(tl.where(ranked < ceiling, ranked, -(2**31)))
        place = tl.where(ceiling >> 16 > NO_SCORE, _LAST_PLACE - (ceiling & _LAST_PLACE), -1)
        best_places = tl.where(tl.arange(0, TOP_SLOTS) == slot, place, best_places)
    return best_places


@triton.jit
def _top_rows(scores, tile_bests, tiles, count, TILES: tl.constexpr):
    tile, slot, offset = tl.arange(0, TILES), tl.arange(0, TOP_SLOTS), tl.arange(0, ROW_TILE)
    best_tiles = _best_places(tl.load(tile_bests + tile, tile < tiles, other=NO_SCORE), tile, count)
    order = tl.sum((best_tiles[None, :] < best_tiles[:, None]).to(tl.int32), 1)
    candidates = tl.load(scores + best_tiles[:, None] * ROW_TILE + offset[None, :], best_tiles[:, None] >= 0, NO_SCORE)
    places = _best_places(candidates, order[:, None] * ROW_TILE + offset[None, :], count)
    own_tiles = tl.max(tl.where(order[None, :] == places[:, None] // ROW_TILE, best_tiles[None, :], -1), 1)
    return tl.where((places >= 0) & (slot < count), own_tiles * ROW_TILE + places % ROW_TILE, -1)


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters", "most_sinks"])
def fixed_rows_kernel(
    q, keys, length, is_real, layouts, sinks, labels, counts, sums, scores, tile_bests,
    left, logit_sums, log_errors, rows, owners, fixed_counts, scale, capacity, real_stride, clusters, most_sinks, width,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, EDGE_SLOTS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0).to(tl.int64)
    sequence, end = head // HEADS, tl.load(length).to(tl.int32)
    _, _, top, recent, first_member = load_layout(layouts, sequence)

    slot = tl.arange(0, EDGE_SLOTS)
    newest = end - 1 - (slot - most_sinks)
    in_window = (slot >= most_sinks) & (newest >= tl.maximum(end - recent, first_member))
    is_recent = tl.load(is_real + sequence * real_stride + newest, in_window, other=0) != 0
    edge_rows = tl.where(is_recent, newest, tl.load(sinks + sequence * most_sinks + slot, slot < most_sinks, other=-1))
    tl.store(rows + head * width + slot, edge_rows)
    tl.store(owners + head * width + slot, -1)

    scores += head * capacity
    top_rows = _top_rows(scores, tile_bests + head * (capacity // ROW_TILE), tl.cdiv(end, ROW_TILE), top, TILES)
    owner = tl.load(labels + head * capacity + top_rows, top_rows >= 0, other=-1).to(tl.int32)
    is_top = owner >= 0  # The scan doesn't know of padding amid the rows.
    top_rows = tl.where(is_top, top_rows, -1)
    tl.store(rows + head * width + EDGE_SLOTS + tl.arange(0, TOP_SLOTS), top_rows)
    tl.store(owners + head * width + EDGE_SLOTS + tl.arange(0, TOP_SLOTS), owner)
    tl.store(fixed_counts + head, tl.sum((edge_rows >= 0).to(tl.int32), 0) + tl.sum(is_top.to(tl.int32), 0))
    tl.store(scores + top_rows, NO_SCORE, is_top)

    # The top rows leave their clusters, whose gates are worked out again.
    k = load_rows(keys + head // GROUP * capacity * SIZE, top_rows, SIZE).to(tl.float32)
    together, places = (owner[:, None] == owner[None, :]).to(tl.float32), head * clusters + owner
    sizes = tl.load(counts + places, is_top, other=0) - tl.sum(together, 1).to(tl.int32)
    key_sums = load_sums(sums, head, 0, owner, is_top, clusters, SIZE) - tl.dot(together, k, input_precision="ieee")
    square_sums = load_sums(sums, head, 1, owner, is_top, clusters, SIZE)
    square_sums -= tl.dot(together, k * k, input_precision="ieee")
    logit_sum, log_error = error_gate(load_query(q, head, scale, SIZE), sizes, key_sums, square_sums)
    tl.store(left + places, sizes, is_top)
    tl.store(logit_sums + places, logit_sum, is_top)
    tl.store(log_errors + places, log_error, is_top)
