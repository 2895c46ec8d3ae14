"""A step's fourth kernel: a split's best tokens, and their partial result. Bound by the latency of chained gathers.

A program takes one split of one head. An item is one of the split's cells, counted along the list of opened pages.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.addressing import MILLION, load_layout, locate
from openattn_plugin.kernels.pdl import wait_for_previous
from openattn_plugin.kernels.softmax import NO_LOGIT, accumulate_tokens, empty_partial, load_queries, store_partial
from openattn_plugin.kernels.two_level.records import (
    ALLOWANCE,
    NO_SCORE,
    OPENED_PAGES,
    PAGE_SIZE,
    PROXY,
    binary_logarithm,
    load_counter,
    logit_pointers,
    read_entry,
    scored_pages,
    split_bits,
)
from sparseattn_core.jit import with_fp_fusion

_COLUMNS, _VECTOR = tl.constexpr(128), tl.constexpr(8)  # A thread holds a column of a span: some vectors of scores.
# The search starts at the rank of the score -8, and first looks within a factor of 2 of it, where most thresholds are.
_USUAL_RANK, _FIRST_REACH = tl.constexpr(-0x4801), tl.constexpr(1024)


@triton.jit
def _load_span(scores, start, items, SPAN: tl.constexpr):
    item = start + tl.arange(0, SPAN)
    # Not as `other`: in a vector of 16-bit integers, Triton 3.6 turns every second negative one into -1.
    return tl.where(item < items, tl.load(scores + item, item < items, other=0).to(tl.int32), NO_SCORE)


@triton.jit
def _by_column(x):
    return tl.sum(tl.sum(x.reshape(x.shape[0] // _COLUMNS // _VECTOR, _COLUMNS, _VECTOR), 2), 0)


@triton.jit
def _emit(chosen, num_splits, taken, start, is_chosen):
    """Each column holds its choices as bits, and writes them one by one: it has few, and a whole prefix sum is slow."""
    item, ones = tl.arange(0, is_chosen.shape[0]), is_chosen.to(tl.int32)
    counts, flags = _by_column(ones), _by_column(ones << (item // (_COLUMNS * _VECTOR) * _VECTOR + item % _VECTOR))
    first = taken + tl.cumsum(counts, 0) - counts
    for n in range(tl.max(counts, 0)):
        lowest = flags & -flags
        bit = binary_logarithm(lowest)
        item_in_span = (bit // _VECTOR * _COLUMNS + tl.arange(0, _COLUMNS)) * _VECTOR + bit % _VECTOR
        tl.store(chosen + (first + n) * num_splits, start + item_in_span, n < counts)
        flags ^= lowest
    return taken + tl.sum(counts, 0)


@triton.jit
def _choose(scores, chosen, num_splits, items, share, floor, SPAN: tl.constexpr, REST: tl.constexpr):
    """Bisect for a score from `floor` up that at most `share` items beat, write those, and give their number.

    The first span of scores stays in registers, and any others are streamed, `REST` at a time.
    """
    first = _load_span(scores, 0, items, SPAN)
    low, high, above = floor, tl.full([], -NO_SCORE - 1, tl.int32), tl.zeros([], tl.int32)
    middle, reach = tl.maximum(floor, _USUAL_RANK), tl.full([], _FIRST_REACH, tl.int32)
    while (low < high) & (above < share):
        found = tl.sum((first > middle).to(tl.int32), 0)
        if REST:
            for start in range(SPAN, items, REST):
                found += tl.sum((_load_span(scores, start, items, REST) > middle).to(tl.int32), 0)
        low = tl.where(found > share, middle + 1, low)
        high = tl.where(found > share, high, middle)
        above = tl.where(found > share, above, found)
        middle = tl.minimum(tl.maximum((low + high) >> 1, middle - reach), middle + reach)
        reach = tl.minimum(2 * reach, -NO_SCORE)

    taken = _emit(chosen, num_splits, 0, 0, first > high)
    if REST:
        for start in range(SPAN, items, REST):
            taken = _emit(chosen, num_splits, taken, start, _load_span(scores, start, items, REST) > high)
    return taken


@with_fp_fusion
@triton.jit(do_not_specialize=["least_score", "num_clusters", "num_pages", "num_partials", "max_chosen"])
def read_kernel(
    q, kv, slots, layouts, positions, logits, page_lists, counters, scores, chosen, num_chosen, partials,
    scale, least_score, num_clusters, num_pages, num_partials, max_chosen,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, HEAD_DIM: tl.constexpr, PROXIES: tl.constexpr,
    SPAN: tl.constexpr, LONG_SPAN: tl.constexpr, TILE: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    split, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    slot, kv_head, index_head = locate(slots, head, KV_HEADS)
    millionths, _, num_splits, _, _ = load_layout(layouts, slot)
    floor = tl.where(millionths < MILLION, least_score, NO_SCORE)
    opened, allowance = load_counter(counters, head, OPENED_PAGES), load_counter(counters, head, ALLOWANCE)
    queries, shift = load_queries(q, head, HEAD_DIM, GROUP, LANES), split_bits(num_splits)
    items = tl.where(split < num_splits, scored_pages(opened) << shift, 0) // _VECTOR * _VECTOR
    share = (allowance - split + num_splits - 1) // num_splits
    positions += index_head * num_pages * PAGE_SIZE + (split << shift)
    # `num_pages` is a multiple of eight. Rounding tells the compiler that the scores are aligned.
    scores += (head * num_pages * PAGE_SIZE + (split * num_pages << shift)) // _VECTOR * _VECTOR
    chosen += head * max_chosen + split  # The splits' lists are interleaved.

    wait_for_previous(USE_PDL)
    if items <= SPAN:
        taken = _choose(scores, chosen, num_splits, items, share, floor, SPAN, 0)
    else:
        taken = _choose(scores, chosen, num_splits, items, share, floor, LONG_SPAN, SPAN)
    tl.debug_barrier()

    partial = empty_partial(HEAD_DIM, LANES)
    for start in tl.range(0, taken, TILE, num_stages=1):
        rank = start + tl.arange(0, TILE)
        # Spare lanes repeat the last token: Triton 3.6 fails to compile this chain of loads with masks.
        item = tl.load(chosen + tl.minimum(rank, taken - 1) * num_splits)
        first, cluster, _fill = read_entry(tl.load(page_lists + head * num_pages + (item >> shift)))
        tokens = tl.where(rank < taken, tl.load(positions + first + (item & ((1 << shift) - 1))), -1)
        proxy_logits = None
        if PROXIES:
            proxy_logits = tl.load(logit_pointers(logits, head, PROXY, cluster, num_clusters, LANES))
            proxy_logits = tl.where(rank[:, None] < taken, proxy_logits, NO_LOGIT)
        partial = accumulate_tokens(partial, queries, kv, slot, kv_head, tokens, proxy_logits, scale)
    store_partial(partials, partial, head, num_partials - tl.num_programs(0) + split, num_partials, GROUP)
    tl.store(num_chosen + head * tl.num_programs(0) + split, taken)
