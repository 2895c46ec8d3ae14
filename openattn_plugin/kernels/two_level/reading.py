"""A stratum's best rows, and their part of the softmax. Bound by the latency of its chain of gathers.

A program takes one stratum of one head. An item is one of the stratum's slots, counted along the list of opened pages.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.chaining import wait_for_previous
from openattn_plugin.kernels.parts import NO_LOGIT, accumulate_rows, empty_part, load_queries, store_part
from openattn_plugin.kernels.shapes import load_layout
from openattn_plugin.kernels.two_level.records import (
    ALLOWANCE,
    LISTED,
    MEAN,
    NO_SCORE,
    PAGE_ROWS,
    binary_logarithm,
    load_plan,
    logit_places,
    read_entry,
    scored_pages,
    stratum_bits,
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
def _emit(chosen, strata, taken, start, is_chosen):
    """Each column holds its choices as bits, and writes them one by one: it has few, and a whole scan is dear."""
    item, ones = tl.arange(0, is_chosen.shape[0]), is_chosen.to(tl.int32)
    counts, flags = _by_column(ones), _by_column(ones << (item // (_COLUMNS * _VECTOR) * _VECTOR + item % _VECTOR))
    first = taken + tl.cumsum(counts, 0) - counts
    for n in range(tl.max(counts, 0)):
        lowest = flags & -flags
        bit = binary_logarithm(lowest)
        own = (bit // _VECTOR * _COLUMNS + tl.arange(0, _COLUMNS)) * _VECTOR + bit % _VECTOR
        tl.store(chosen + (first + n) * strata, start + own, n < counts)
        flags ^= lowest
    return taken + tl.sum(counts, 0)


@triton.jit
def _choose(scores, chosen, strata, items, share, SPAN: tl.constexpr, REST: tl.constexpr):
    """Bisect for a score that at most `share` items beat, write those items, and give their number.

    The first span of scores stays in registers, and any others are streamed, `REST` at a time.
    """
    first = _load_span(scores, 0, items, SPAN)
    low, high, above = tl.full([], NO_SCORE, tl.int32), tl.full([], -NO_SCORE - 1, tl.int32), tl.zeros([], tl.int32)
    middle, reach = tl.full([], _USUAL_RANK, tl.int32), tl.full([], _FIRST_REACH, tl.int32)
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

    taken = _emit(chosen, strata, 0, 0, first > high)
    if REST:
        for start in range(SPAN, items, REST):
            taken = _emit(chosen, strata, taken, start, _load_span(scores, start, items, REST) > high)
    return taken


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters", "pool", "parts", "most_chosen"])
def read_kernel(
    q, keys, values, layouts, positions, logits, listed, plans, scores, chosen, takens, outs, totals, peaks,
    scale, capacity, clusters, pool, parts, most_chosen,
    HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr, PROXIES: tl.constexpr,
    SPAN: tl.constexpr, LONG_SPAN: tl.constexpr, ROWS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    stratum, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    _, _, strata, _, _ = load_layout(layouts, head // HEADS)
    opened, allowance = load_plan(plans, head, LISTED), load_plan(plans, head, ALLOWANCE)
    queries, stored, shift = load_queries(q, head, SIZE, GROUP, LANES), head * capacity * SIZE, stratum_bits(strata)
    items = tl.where(stratum < strata, scored_pages(opened) << shift, 0) // _VECTOR * _VECTOR
    share = (allowance - stratum + strata - 1) // strata
    positions += head * pool * PAGE_ROWS + (stratum << shift)
    scores += (head * pool * PAGE_ROWS + (stratum * pool << shift)) // _VECTOR * _VECTOR  # The pool is in eights.
    chosen += head * most_chosen + stratum  # The strata's lists are interleaved.

    wait_for_previous(CHAINED)
    if items <= SPAN:
        taken = _choose(scores, chosen, strata, items, share, SPAN, 0)
    else:
        taken = _choose(scores, chosen, strata, items, share, LONG_SPAN, SPAN)
    tl.debug_barrier()

    out, total, peak = empty_part(SIZE, LANES)
    for start in tl.range(0, taken, ROWS, num_stages=1):
        rank = start + tl.arange(0, ROWS)
        # Spare lanes repeat the last row: Triton 3.6 fails to compile this chain of loads with masks.
        item = tl.load(chosen + tl.minimum(rank, taken - 1) * strata)
        first, owner, _fill = read_entry(tl.load(listed + head * pool + (item >> shift)))
        rows = tl.where(rank < taken, tl.load(positions + first + (item & ((1 << shift) - 1))), -1)
        less = None
        if PROXIES:
            less = tl.load(logit_places(logits, head, MEAN, owner, clusters, LANES))
            less = tl.where(rank[:, None] < taken, less, NO_LOGIT)
        out, total, peak = accumulate_rows(out, total, peak, queries, keys + stored, values + stored, rows, less, scale)
    store_part(outs, totals, peaks, out, total, peak, head, parts - tl.num_programs(0) + stratum, parts, GROUP)
    tl.store(takens + head * tl.num_programs(0) + stratum, taken)
