"""A stratum's best rows, and their part of the softmax. Bound by the latency of its chain of gathers.

A program takes one stratum of one head. An item is one of the stratum's slots, counted along the list of opened pages.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.shapes import load_layout
from openattn_plugin.kernels.two_level.opening import compact
from openattn_plugin.kernels.two_level.parts import NO_LOGIT, accumulate_rows, empty_part, store_part
from openattn_plugin.kernels.two_level.records import (
    ALLOWANCE,
    LISTED,
    MEAN,
    NO_SCORE,
    PAGE_BITS,
    PAGE_ROWS,
    PLAN_SIZE,
    load_queries,
    logit_places,
    read_entry,
)


@triton.jit
def _load_scores(scores, start, items, shift, SPAN: tl.constexpr):
    """The stratum has 2^shift places in a page."""
    item = start + tl.arange(0, SPAN)
    places = (item >> shift << PAGE_BITS) + (item & ((1 << shift) - 1))
    return tl.load(scores + places, item < items, other=NO_SCORE).to(tl.int32)


@triton.jit
def _emit(chosen, strata, taken, start, is_chosen, THREADS: tl.constexpr):
    places, more = compact(is_chosen, THREADS)
    tl.store(chosen + (taken + places) * strata, start + tl.arange(0, is_chosen.shape[0]), is_chosen)
    return taken + more


@triton.jit
def _choose(scores, chosen, strata, shift, items, share, SPAN: tl.constexpr, REST: tl.constexpr, THREADS: tl.constexpr):
    """Bisect for a score that at most `share` items beat, write those items, and give their number.

    The first span of scores stays in registers, and any others are streamed, `REST` at a time.
    """
    first = _load_scores(scores, 0, items, shift, SPAN)
    low, high, above = tl.full([], NO_SCORE, tl.int32), tl.full([], -NO_SCORE - 1, tl.int32), tl.zeros([], tl.int32)
    while (low < high) & (above < share):
        middle = (low + high) >> 1
        found = tl.sum((first > middle).to(tl.int32), 0)
        if REST:
            for start in range(SPAN, items, REST):
                found += tl.sum((_load_scores(scores, start, items, shift, REST) > middle).to(tl.int32), 0)
        low = tl.where(found > share, middle + 1, low)
        high = tl.where(found > share, high, middle)
        above = tl.where(found > share, above, found)

    taken = _emit(chosen, strata, 0, 0, first > high, THREADS)
    if REST:
        for start in range(SPAN, items, REST):
            taken = _emit(chosen, strata, taken, start, _load_scores(scores, start, items, shift, REST) > high, THREADS)
    return taken


@triton.jit(do_not_specialize=["clusters", "pool", "parts", "most_chosen"])
def read_kernel(
    q, keys, values, layouts, positions, logits, listed, plans, scores, chosen, takens, outs, totals, peaks,
    scale, capacity, clusters, pool, parts, most_chosen,
    HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr, PROXIES: tl.constexpr,
    SPAN: tl.constexpr, LONG_SPAN: tl.constexpr, ROWS: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    stratum, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    _, _, strata, _, _ = load_layout(layouts, head // HEADS)
    opened, allowance = tl.load(plans + head * PLAN_SIZE + LISTED), tl.load(plans + head * PLAN_SIZE + ALLOWANCE)
    queries, stored = load_queries(q, head, SIZE, GROUP, LANES), head * capacity * SIZE
    shift = 127 - (strata.to(tl.float32).to(tl.int32, bitcast=True) >> 23) + PAGE_BITS  # By the float's exponent.
    items, share = tl.where(stratum < strata, opened << shift, 0), (allowance - stratum + strata - 1) // strata
    own_slots = head * pool * PAGE_ROWS + (stratum << shift)
    chosen += head * most_chosen + stratum  # The strata's lists are interleaved.
    if items <= SPAN:
        taken = _choose(scores + own_slots, chosen, strata, shift, items, share, SPAN, 0, THREADS)
    else:
        taken = _choose(scores + own_slots, chosen, strata, shift, items, share, LONG_SPAN, SPAN, THREADS)
    tl.debug_barrier()

    out, total, peak = empty_part(SIZE, LANES)
    for start in tl.range(0, taken, ROWS, num_stages=1):
        rank = start + tl.arange(0, ROWS)
        # Spare lanes repeat the last row: Triton 3.6 fails to compile this chain of loads with masks.
        item = tl.load(chosen + tl.minimum(rank, taken - 1) * strata)
        first, owner, _fill = read_entry(tl.load(listed + head * pool + (item >> shift)))
        rows = tl.where(rank < taken, tl.load(positions + own_slots + first + (item & ((1 << shift) - 1))), -1)
        less = None
        if PROXIES:
            less = tl.load(logit_places(logits, head, MEAN, owner, clusters, LANES))
            less = tl.where(rank[:, None] < taken, less, NO_LOGIT)
        out, total, peak = accumulate_rows(out, total, peak, queries, keys + stored, values + stored, rows, less, scale)
    store_part(outs, totals, peaks, out, total, peak, head, parts - tl.num_programs(0) + stratum, parts, GROUP)
    tl.store(takens + head * tl.num_programs(0) + stratum, taken)
