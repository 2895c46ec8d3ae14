"""The second level: a 16-bit score for each slot of the opened pages, in the order of their list.

Bound by reading the codes. A head's programs take its tiles of pages in turn, and there are enough of them that heads
which open more than others are spread over the GPU. A byte's halves are masked out and multiplied as int8.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.two_level.records import (
    CENTRE,
    LISTED,
    NO_SCORE,
    NORMALISER,
    OFFSET,
    PAGE_ROWS,
    PLAN_SIZE,
    UNIT,
    logit_places,
    read_entry,
    reverse_bits,
    term_places,
)


@triton.jit(do_not_specialize=["clusters", "pool"])
def scan_pages_kernel(
    codes, steps, logits, digits, terms, listed, plans, scores, clusters, pool,
    LANES: tl.constexpr, SIZE: tl.constexpr, PAGES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = SIZE // 2
    head, byte, place = tl.program_id(1).to(tl.int64), tl.arange(0, HALF), tl.arange(0, PAGE_ROWS)[None, :]
    slots, opened = head * pool * PAGE_ROWS, tl.load(plans + head * PLAN_SIZE + LISTED)
    codes, steps, scores, listed = codes + slots * HALF, steps + slots, scores + slots, listed + head * pool
    own_digits = digits + (head * LANES + tl.arange(0, LANES)[None, :]) * SIZE + byte[:, None]
    low, high = tl.load(own_digits), tl.load(own_digits + HALF)
    unit, offset = tl.load(term_places(terms, head, UNIT, LANES)), tl.load(term_places(terms, head, OFFSET, LANES))
    normaliser = tl.load(term_places(terms, head, NORMALISER, LANES))

    for start in tl.range(tl.program_id(0) * PAGES, opened, tl.num_programs(0) * PAGES, num_stages=STAGES):
        turn = start + tl.arange(0, PAGES)
        first, cluster, fill = read_entry(tl.load(listed + turn, turn < opened, other=0))
        slot = tl.multiple_of(first, PAGE_ROWS)[:, None] + place
        is_filled = ((reverse_bits(place) - cluster[:, None]) & (PAGE_ROWS - 1)) < fill[:, None]
        code = tl.load(codes + slot[:, :, None] * HALF + byte[None, None, :], is_filled[:, :, None], other=0)
        step, base = tl.load(steps + slot), tl.load(logit_places(logits, head, CENTRE, cluster, clusters, LANES))
        code = code.reshape(PAGES * PAGE_ROWS, HALF)
        sums = tl.dot(code & -16, high, tl.dot(code & 15, low, out_dtype=tl.int32) * 16, out_dtype=tl.int32)
        sums = ((sums.to(tl.float32) + offset[None, :]) * unit[None, :]).reshape(PAGES, PAGE_ROWS, LANES)
        score = tl.max(sums * step.to(tl.float32)[:, :, None] + (base - normaliser[None, :])[:, None, :], 2)
        bits = tl.minimum(tl.maximum(score, -60_000.0), 60_000.0).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
        ranked = tl.where(is_filled, bits ^ (bits >> 15 & 0x7FFF), NO_SCORE)
        tl.store(scores + turn[:, None] * PAGE_ROWS + place, ranked, turn[:, None] < opened)
