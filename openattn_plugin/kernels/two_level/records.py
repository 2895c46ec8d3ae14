"""How the kernels read the index, and what they hand on to each other.

A group's queries lie along the last axis of every tile, in lanes, since the tensor cores pad that axis the least.
"""

import triton
import triton.language as tl

from openattn_plugin.ops.two_level import pages, selection

PAGE_BITS, PAGE_ROWS = tl.constexpr(pages.PAGE_BITS), tl.constexpr(pages.PAGE_ROWS)
FILL_BITS, NO_SCORE = tl.constexpr(pages.FILL_BITS), tl.constexpr(selection.NO_SCORE)
RECORD_BITS = tl.constexpr(15)  # An entry of the list of opened pages is the page, shifted by this, plus its record.
_FILL_MASK, _CLUSTER_MASK = (tl.constexpr(2**bits.value - 1) for bits in (FILL_BITS, RECORD_BITS - FILL_BITS))

CENTRE, MEAN, DEVIATION, MEAN_VALUE = map(tl.constexpr, range(4))  # Of a summary, and the first three of its logits.
LISTED, ALLOWANCE, FIXED, OPENED, REAL, PLAN_SIZE = map(tl.constexpr, range(6))  # A head's plan for this step.
UNIT, OFFSET, NORMALISER, TERMS = map(tl.constexpr, range(4))  # What turns a query's sum over a code into a score.


@triton.jit
def reverse_bits(x):
    x = (x & 7) << 3 | (x >> 3 & 7)
    return (x & 9) << 2 | (x & 18) | (x >> 2 & 9)


@triton.jit
def read_entry(entry):
    """The page's first slot, its cluster, and the rows in it."""
    page = (entry.to(tl.uint32) >> RECORD_BITS).to(tl.int32)
    return page << PAGE_BITS, (entry >> FILL_BITS) & _CLUSTER_MASK, entry & _FILL_MASK


@triton.jit
def load_queries(q, head, SIZE: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr):
    lane = tl.arange(0, LANES)[None, :]
    return tl.load(q + (head * GROUP + lane) * SIZE + tl.arange(0, SIZE)[:, None], lane < GROUP, other=0.0)


@triton.jit
def load_rows(stored, rows, SIZE: tl.constexpr):
    """Keys or values of one head, with zeros for the position -1."""
    places = rows.to(tl.int64)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    return tl.load(stored + places, rows[:, None] >= 0, other=0.0)


@triton.jit
def load_summary(summaries, head, term, cluster, clusters, in_use, SIZE: tl.constexpr):
    places = ((head * 4 + term) * clusters + cluster[:, None]) * SIZE + tl.arange(0, SIZE)[None, :]
    return tl.load(summaries + places, cluster[:, None] < tl.maximum(in_use, 1), other=0.0)


@triton.jit
def logit_places(logits, head, term, cluster, clusters, LANES: tl.constexpr):
    return logits + ((head * 3 + term) * clusters + cluster[:, None]) * LANES + tl.arange(0, LANES)[None, :]


@triton.jit
def term_places(terms, head, term, LANES: tl.constexpr):
    return terms + (head * TERMS + term) * LANES + tl.arange(0, LANES)
