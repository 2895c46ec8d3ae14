"""The second level: one stratum scans its share of the opened pages, and chooses its best rows.

The scan is bound by reading the codes. A byte's two halves are masked out and multiplied as int8, so nothing is
converted. An item is one of the stratum's slots, counted along the list of opened pages.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.two_level.records import (
    CENTRE,
    FILL_BITS,
    PAGE_BITS,
    PAGE_ROWS,
    RECORD_BITS,
    load_queries,
    logit_places,
    reverse_bits,
)
from openattn_plugin.ops.two_level import codebook, selection

_CODE_LIMIT, _QUERY_LIMIT = tl.constexpr(codebook.CODE_LIMIT), tl.constexpr(selection.QUERY_LIMIT)
_NO_SCORE = tl.constexpr(selection.NO_SCORE)
_FILL_MASK, _CLUSTER_MASK = (tl.constexpr(2**bits.value - 1) for bits in (FILL_BITS, RECORD_BITS - FILL_BITS))


@triton.jit
def locate(entry, item, stratum, shift):
    """Items' slots and clusters, from their pages' entries. The stratum has 2^shift places in a page."""
    page = (entry.to(tl.uint32) >> RECORD_BITS).to(tl.int32)
    return (page << PAGE_BITS) + (stratum << shift) + (item & ((1 << shift) - 1)), (entry >> FILL_BITS) & _CLUSTER_MASK


@triton.jit
def scan(
    q, weights, codes, steps, listed, logits, normalisers, scores, head, stratum, shift, items, clusters, scale,
    GROUP: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = SIZE // 2
    byte, lane = tl.arange(0, HALF), tl.arange(0, LANES)
    low = load_queries(q, head, 0, SIZE, HALF, GROUP, LANES) / tl.load(weights + head * SIZE + byte)[:, None]
    high = load_queries(q, head, HALF, SIZE, HALF, GROUP, LANES) / tl.load(weights + head * SIZE + HALF + byte)[:, None]
    unit = tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 0) / _QUERY_LIMIT, 1e-30)[None, :]
    low, high = tl.floor(low / unit + 0.5), tl.floor(high / unit + 0.5)
    offset = 16 * tl.sum(high / 2 - _CODE_LIMIT * low, 0)[None, :]
    low, high, unit = low.to(tl.int8), high.to(tl.int8), unit * (scale / 16)
    normaliser = tl.where(lane < GROUP, tl.load(normalisers + head * LANES + lane), float("inf"))[None, :]

    for start in tl.range(0, items, TILE, num_stages=STAGES):
        item = start + tl.arange(0, TILE)
        entry = tl.load(listed + (item >> shift), item < items, other=0)
        slot, cluster = locate(entry, item, stratum, shift)
        is_filled = ((reverse_bits(slot) - cluster) & (PAGE_ROWS - 1)) < (entry & _FILL_MASK)
        code = tl.load(codes + slot[:, None] * HALF + byte[None, :], is_filled[:, None], other=0)
        step = tl.load(steps + slot, is_filled, other=0.0).to(tl.float32)
        digits = tl.dot(code & -16, high, tl.dot(code & 15, low, out_dtype=tl.int32) * 16, out_dtype=tl.int32)
        base = tl.load(logit_places(logits, head, CENTRE, cluster, clusters, LANES)) - normaliser
        score = tl.max((digits.to(tl.float32) + offset) * unit * step[:, None] + base, 1)
        bits = tl.minimum(tl.maximum(score, -60_000.0), 60_000.0).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
        tl.store(scores + item, tl.where(is_filled, bits ^ (bits >> 15 & 0x7FFF), _NO_SCORE), item < items)


@triton.jit
def _load_scores(scores, start, items, SPAN: tl.constexpr):
    item = start + tl.arange(0, SPAN)
    return tl.load(scores + item, item < items, other=_NO_SCORE).to(tl.int32)


@triton.jit
def _emit(chosen, strata, taken, start, is_chosen, SPAN: tl.constexpr):
    ones = is_chosen.to(tl.int32)
    tl.store(chosen + (taken + tl.cumsum(ones, 0) - 1) * strata, start + tl.arange(0, SPAN), is_chosen)
    return taken + tl.sum(ones, 0)


@triton.jit
def choose(scores, chosen, strata, items, share, SPAN: tl.constexpr):
    """Bisect for the lowest score that at most `share` items beat, write those items, and give their number.

    The first span of scores stays in registers. The strata's lists are interleaved.
    """
    first = _load_scores(scores, 0, items, SPAN)
    low, high, above = tl.full([], _NO_SCORE, tl.int32), tl.full([], -_NO_SCORE - 1, tl.int32), tl.zeros([], tl.int32)
    while (low < high) & (above < share):
        middle = (low + high) >> 1
        beating = (first > middle).to(tl.int32)
        for start in range(SPAN, items, SPAN):
            beating += (_load_scores(scores, start, items, SPAN) > middle).to(tl.int32)
        found = tl.sum(beating, 0)
        low = tl.where(found > share, middle + 1, low)
        high = tl.where(found > share, high, middle)
        above = tl.where(found > share, above, found)

    taken = _emit(chosen, strata, 0, 0, first > high, SPAN)
    for start in range(SPAN, items, SPAN):
        taken = _emit(chosen, strata, taken, start, _load_scores(scores, start, items, SPAN) > high, SPAN)
    return taken
