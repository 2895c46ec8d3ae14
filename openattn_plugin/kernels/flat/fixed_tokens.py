"""The tokens that are read before any quota: the sink, the recent tokens, and the top tokens of the scan.

Bound by latency. A program takes one head. The top tokens lie in the tiles with the best scores, so only those are
searched. A score and its place share one int32, which makes ties go to the earlier position.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.addressing import load_layout, load_vectors
from openattn_plugin.kernels.flat.gate import error_gate, load_sums
from openattn_plugin.kernels.flat.shapes import NO_SCORE, TOKEN_TILE, TOP_ITEMS, load_query
from sparseattn_core.jit import with_fp_fusion

_LAST_PLACE = tl.constexpr(2**16 - 1)


@triton.jit
def _best_places(scores, places, count):
    """The places of the `count` best scores, best first, with -1 in the items that are left."""
    ranked = scores.to(tl.int32) * (_LAST_PLACE + 1) + (_LAST_PLACE - places)
    best_places, ceiling = tl.full([TOP_ITEMS], -1, tl.int32), tl.full([], 2**31 - 1, tl.int32)
    for item in range(count):
        ceiling = tl.max(tl.where(ranked < ceiling, ranked, -(2**31)))
        place = tl.where(ceiling >> 16 > NO_SCORE, _LAST_PLACE - (ceiling & _LAST_PLACE), -1)
        best_places = tl.where(tl.arange(0, TOP_ITEMS) == item, place, best_places)
    return best_places


@triton.jit
def _top_tokens(scores, tile_bests, tiles, count, TILES: tl.constexpr):
    tile, item, offset = tl.arange(0, TILES), tl.arange(0, TOP_ITEMS), tl.arange(0, TOKEN_TILE)
    best_tiles = _best_places(tl.load(tile_bests + tile, tile < tiles, other=NO_SCORE), tile, count)
    order = tl.sum((best_tiles[None, :] < best_tiles[:, None]).to(tl.int32), 1)
    candidates = tl.load(
        scores + best_tiles[:, None] * TOKEN_TILE + offset[None, :], best_tiles[:, None] >= 0, NO_SCORE
    )
    places = _best_places(candidates, order[:, None] * TOKEN_TILE + offset[None, :], count)
    top_tiles = tl.max(tl.where(order[None, :] == places[:, None] // TOKEN_TILE, best_tiles[None, :], -1), 1)
    return tl.where((places >= 0) & (item < count), top_tiles * TOKEN_TILE + places % TOKEN_TILE, -1)


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters", "max_sinks"])
def fixed_tokens_kernel(
    q, keys, seq_lens, valid_mask, layouts, sinks, labels, counts, sums, scores, tile_bests,
    left, logit_sums, log_errors, tokens, owners, fixed_counts, scale, capacity, mask_stride, clusters, max_sinks,
    width,
    NUM_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, EDGE_ITEMS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0).to(tl.int64)
    sequence, end = head // NUM_HEADS, tl.load(seq_lens + head // NUM_HEADS)
    _, _, top, recent, first_member = load_layout(layouts, sequence)

    item = tl.arange(0, EDGE_ITEMS)
    newest = end - 1 - (item - max_sinks)
    in_window = (item >= max_sinks) & (newest >= tl.maximum(end - recent, first_member))
    is_recent = tl.load(valid_mask + sequence * mask_stride + newest, in_window, other=0) != 0
    edge_tokens = tl.where(is_recent, newest, tl.load(sinks + sequence * max_sinks + item, item < max_sinks, other=-1))
    tl.store(tokens + head * width + item, edge_tokens)
    tl.store(owners + head * width + item, -1)

    scores += head * capacity
    top_tokens = _top_tokens(scores, tile_bests + head * (capacity // TOKEN_TILE), tl.cdiv(end, TOKEN_TILE), top, TILES)
    owner = tl.load(labels + head * capacity + top_tokens, top_tokens >= 0, other=-1).to(tl.int32)
    is_top = owner >= 0  # The scan doesn't know of padding amid the tokens.
    top_tokens = tl.where(is_top, top_tokens, -1)
    tl.store(tokens + head * width + EDGE_ITEMS + tl.arange(0, TOP_ITEMS), top_tokens)
    tl.store(owners + head * width + EDGE_ITEMS + tl.arange(0, TOP_ITEMS), owner)
    tl.store(fixed_counts + head, tl.sum((edge_tokens >= 0).to(tl.int32), 0) + tl.sum(is_top.to(tl.int32), 0))
    tl.store(scores + top_tokens, NO_SCORE, is_top)

    # The top tokens leave their clusters, whose gates are worked out again.
    k = load_vectors(keys + head // GROUP * capacity * HEAD_DIM, top_tokens, HEAD_DIM).to(tl.float32)
    together, places = (owner[:, None] == owner[None, :]).to(tl.float32), head * clusters + owner
    sizes = tl.load(counts + places, is_top, other=0) - tl.sum(together, 1).to(tl.int32)
    key_sums = load_sums(sums, head, 0, owner, is_top, clusters, HEAD_DIM) - tl.dot(together, k, input_precision="ieee")
    square_sums = load_sums(sums, head, 1, owner, is_top, clusters, HEAD_DIM)
    square_sums -= tl.dot(together, k * k, input_precision="ieee")
    logit_sum, log_error = error_gate(load_query(q, head, scale, HEAD_DIM), sizes, key_sums, square_sums)
    tl.store(left + places, sizes, is_top)
    tl.store(logit_sums + places, logit_sum, is_top)
    tl.store(log_errors + places, log_error, is_top)
