"""A step's third kernel: a 16-bit score for each cell of the opened pages, stored split by split.

Bound by reading the codes. A head's programs take its tiles of pages in turn. Where heads are many, each gets programs
in proportion to the pages that it opened. Where they are few, an equal share is plenty, and needs no wait to work out.
A byte's halves are masked out and multiplied as int8.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.addressing import load_layout, locate
from openattn_plugin.kernels.pdl import wait_for_previous
from openattn_plugin.kernels.two_level.records import (
    CENTRE,
    NO_SCORE,
    NORMALISER,
    OFFSET,
    OPENED_PAGES,
    PAGE_SIZE,
    QUERY_SCALE,
    load_counter,
    logit_pointers,
    read_entry,
    reverse_bits,
    scored_pages,
    split_bits,
    term_pointers,
)
from sparseattn_core.jit import with_fp_fusion


@triton.jit
def _share_out(counters, num_heads, ALL_HEADS: tl.constexpr, PAGES: tl.constexpr):
    """This program's head, that head's opened pages, the program's turn among that head's programs, and their number.

    A spare program gets zeros.
    """
    head, program = tl.arange(0, ALL_HEADS), tl.program_id(0)
    opened = tl.where(head < num_heads, load_counter(counters, tl.minimum(head, num_heads - 1), OPENED_PAGES), 0)
    tiles = tl.cdiv(opened, PAGES)
    programs = tl.cdiv(tiles, tl.maximum(tl.cdiv(tl.sum(tiles, 0), tl.num_programs(0) - num_heads), 1))
    turn = program - tl.cumsum(programs, 0) + programs
    one_hot = ((turn >= 0) & (turn < programs)).to(tl.int32)
    return (
        tl.sum(one_hot * head, 0),
        tl.sum(one_hot * opened, 0),
        tl.sum(one_hot * turn, 0),
        tl.sum(one_hot * programs, 0),
    )


@with_fp_fusion
@triton.jit(do_not_specialize=["num_heads", "num_clusters", "num_pages"])
def scan_pages_kernel(
    slots, layouts, codes, code_scales, logits, quantised_q, terms, page_lists, counters, scores,
    num_heads, num_clusters, num_pages,
    KV_HEADS: tl.constexpr, ALL_HEADS: tl.constexpr, LANES: tl.constexpr, HEAD_DIM: tl.constexpr, PAGES: tl.constexpr,
    STAGES: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = HEAD_DIM // 2
    if ALL_HEADS is None:
        head, turn, programs = tl.program_id(1), tl.program_id(0), tl.num_programs(0)
    else:
        wait_for_previous(USE_PDL)
        head, opened, turn, programs = _share_out(counters, num_heads, ALL_HEADS, PAGES)
    head, byte, in_page = head.to(tl.int64), tl.arange(0, HALF), tl.arange(0, PAGE_SIZE)[None, :]
    slot, _, index_head = locate(slots, head, KV_HEADS)
    _, _, num_splits, _, _ = load_layout(layouts, slot)
    first_cell, shift = index_head * num_pages * PAGE_SIZE, split_bits(num_splits)
    codes, code_scales = codes + first_cell * HALF, code_scales + first_cell
    scores, page_lists = scores + head * num_pages * PAGE_SIZE, page_lists + head * num_pages
    quantised_q += (head * LANES + tl.arange(0, LANES)[None, :]) * HEAD_DIM + byte[:, None]
    low, high = tl.load(quantised_q), tl.load(quantised_q + HALF)
    query_scale = tl.load(term_pointers(terms, head, QUERY_SCALE, LANES))
    offset = tl.load(term_pointers(terms, head, OFFSET, LANES))
    if ALL_HEADS is None:
        wait_for_previous(USE_PDL)
        opened = load_counter(counters, head, OPENED_PAGES)
    scored, normaliser = scored_pages(opened), tl.load(term_pointers(terms, head, NORMALISER, LANES))

    for start in tl.range(turn * PAGES, scored, tl.maximum(programs, 1) * PAGES, num_stages=STAGES):
        entry = start + tl.arange(0, PAGES)
        first, cluster, fill = read_entry(tl.load(page_lists + entry, entry < opened, other=0))
        cell = tl.multiple_of(first, PAGE_SIZE)[:, None] + in_page
        is_filled = ((reverse_bits(in_page) - cluster[:, None]) & (PAGE_SIZE - 1)) < fill[:, None]
        code = tl.load(codes + cell[:, :, None] * HALF + byte[None, None, :], is_filled[:, :, None], other=0)
        code_scale = tl.load(code_scales + cell)
        centre_logits = tl.load(logit_pointers(logits, head, CENTRE, cluster, num_clusters, LANES))
        code = code.reshape(PAGES * PAGE_SIZE, HALF)
        sums = tl.dot(code & -16, high, tl.dot(code & 15, low, out_dtype=tl.int32) * 16, out_dtype=tl.int32)
        sums = ((sums.to(tl.float32) + offset[None, :]) * query_scale[None, :]).reshape(PAGES, PAGE_SIZE, LANES)
        base = (centre_logits - normaliser[None, :])[:, None, :]
        score = tl.max(sums * code_scale.to(tl.float32)[:, :, None] + base, 2)
        bits = tl.minimum(tl.maximum(score, -60_000.0), 60_000.0).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
        ordered = tl.where(is_filled, bits ^ (bits >> 15 & 0x7FFF), NO_SCORE)  # Integers in the order of the floats.
        items = (((in_page >> shift) * num_pages + entry[:, None]) << shift) + (in_page & ((1 << shift) - 1))
        tl.store(scores + items, ordered, entry[:, None] < scored)
