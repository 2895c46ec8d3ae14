"""The second level: a 16-bit score for each opened slot, stratum by stratum in the order of their list.

Bound by reading the codes. A head's programs take its tiles of pages in turn. Where heads are many, each gets programs
in proportion to the pages that it opened. Where they are few, an equal share is plenty, and needs no wait to work out.
A byte's halves are masked out and multiplied as int8.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.chaining import wait_for_previous
from openattn_plugin.kernels.shapes import load_layout
from openattn_plugin.kernels.two_level.records import (
    CENTRE,
    LISTED,
    NO_SCORE,
    NORMALISER,
    OFFSET,
    PAGE_ROWS,
    UNIT,
    load_plan,
    logit_places,
    read_entry,
    reverse_bits,
    scored_pages,
    stratum_bits,
    term_places,
)
from sparseattn_core.jit import with_fp_fusion


@triton.jit
def _share_out(plans, heads, ALL_HEADS: tl.constexpr, PAGES: tl.constexpr):
    """This program's head and its opened pages, or 0, the program's turn among that head's, and their number."""
    head, program = tl.arange(0, ALL_HEADS), tl.program_id(0)
    opened = tl.where(head < heads, load_plan(plans, tl.minimum(head, heads - 1), LISTED), 0)
    tiles = tl.cdiv(opened, PAGES)
    programs = tl.cdiv(tiles, tl.maximum(tl.cdiv(tl.sum(tiles, 0), tl.num_programs(0) - heads), 1))
    turn = program - tl.cumsum(programs, 0) + programs
    own = ((turn >= 0) & (turn < programs)).to(tl.int32)
    return tl.sum(own * head, 0), tl.sum(own * opened, 0), tl.sum(own * turn, 0), tl.sum(own * programs, 0)


@with_fp_fusion
@triton.jit(do_not_specialize=["heads", "clusters", "pool"])
def scan_pages_kernel(
    layouts, codes, steps, logits, digits, terms, listed, plans, scores, heads, clusters, pool,
    HEADS: tl.constexpr, ALL_HEADS: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr, PAGES: tl.constexpr,
    STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = SIZE // 2
    if ALL_HEADS is None:
        head, own_turn, programs = tl.program_id(1), tl.program_id(0), tl.num_programs(0)
    else:
        wait_for_previous(CHAINED)
        head, opened, own_turn, programs = _share_out(plans, heads, ALL_HEADS, PAGES)
    head, byte, place = head.to(tl.int64), tl.arange(0, HALF), tl.arange(0, PAGE_ROWS)[None, :]
    _, _, strata, _, _ = load_layout(layouts, head // HEADS)
    slots, shift = head * pool * PAGE_ROWS, stratum_bits(strata)
    codes, steps, scores, listed = codes + slots * HALF, steps + slots, scores + slots, listed + head * pool
    own_digits = digits + (head * LANES + tl.arange(0, LANES)[None, :]) * SIZE + byte[:, None]
    low, high = tl.load(own_digits), tl.load(own_digits + HALF)
    unit, offset = tl.load(term_places(terms, head, UNIT, LANES)), tl.load(term_places(terms, head, OFFSET, LANES))
    if ALL_HEADS is None:
        wait_for_previous(CHAINED)
        opened = load_plan(plans, head, LISTED)
    scored, normaliser = scored_pages(opened), tl.load(term_places(terms, head, NORMALISER, LANES))

    for start in tl.range(own_turn * PAGES, scored, tl.maximum(programs, 1) * PAGES, num_stages=STAGES):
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
        items = (((place >> shift) * pool + turn[:, None]) << shift) + (place & ((1 << shift) - 1))
        tl.store(scores + items, ranked, turn[:, None] < scored)
