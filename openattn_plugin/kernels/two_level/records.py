"""How the kernels read the index, and what they hand on to each other."""

import triton
import triton.language as tl

from openattn_plugin.ops.two_level import pages

PAGE_BITS, PAGE_ROWS = tl.constexpr(pages.PAGE_BITS), tl.constexpr(pages.PAGE_ROWS)
FILL_BITS = tl.constexpr(pages.FILL_BITS)
RECORD_BITS = tl.constexpr(15)  # An entry of the list of opened pages is the page, shifted by this, plus its record.
NO_LOGIT = tl.constexpr(-1e30)  # Finite, so that nothing to attend to gives zeros.
CLUSTER_TILE, EDGE_TILE = tl.constexpr(64), tl.constexpr(32)

CENTRE, MEAN, DEVIATION, MEAN_VALUE = map(tl.constexpr, range(4))  # Of a summary, and the first three of its logits.
LISTED, ALLOWANCE, FIXED, OPENED, REAL, PLAN_SIZE = map(tl.constexpr, range(6))  # A head's plan for this step.


@triton.jit
def reverse_bits(x):
    x = (x & 7) << 3 | (x >> 3 & 7)
    return (x & 9) << 2 | (x & 18) | (x >> 2 & 9)


@triton.jit
def load_queries(q, head, first, SIZE: tl.constexpr, LENGTH: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr):
    """`LENGTH` coordinates from `first` on, with a lane for each query and zeros in the others: (LENGTH, LANES)."""
    lane = tl.arange(0, LANES)[None, :]
    return tl.load(q + (head * GROUP + lane) * SIZE + first + tl.arange(0, LENGTH)[:, None], lane < GROUP, other=0.0)


@triton.jit
def load_rows(stored, rows, SIZE: tl.constexpr):
    """Keys or values of one head, with zeros for the position -1."""
    places = rows.to(tl.int64)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    return tl.load(stored + places, rows[:, None] >= 0, other=0.0)


@triton.jit
def load_summary(summaries, head, term, cluster, clusters, SIZE: tl.constexpr):
    places = ((head * 4 + term) * clusters + cluster[:, None]) * SIZE + tl.arange(0, SIZE)[None, :]
    return tl.load(summaries + places, cluster[:, None] < clusters, other=0.0)


@triton.jit
def logit_places(logits, head, term, cluster, clusters, LANES: tl.constexpr):
    return logits + ((head * 3 + term) * clusters + cluster[:, None]) * LANES + tl.arange(0, LANES)[None, :]


@triton.jit
def edge_rows(start, sinks, most_sinks, is_real, length, recent, first_member):
    """One tile of a sequence's sink rows and then its recent ones, with -1 in gaps."""
    slot = start + tl.arange(0, EDGE_TILE)
    newest = length - 1 - (slot - most_sinks)
    is_recent = (slot >= most_sinks) & (slot < most_sinks + recent) & (newest >= first_member)
    is_recent &= tl.load(is_real + newest, is_recent, other=0) != 0
    return tl.where(is_recent, newest, tl.load(sinks + slot, slot < most_sinks, other=-1))
