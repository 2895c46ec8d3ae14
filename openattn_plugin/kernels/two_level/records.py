"""How the kernels read the index, and what they hand on to each other."""

import triton
import triton.language as tl

from openattn_plugin.kernels import constants

PAGE_BITS, PAGE_ROWS = tl.constexpr(constants.PAGE_BITS), tl.constexpr(constants.PAGE_ROWS)
FILL_BITS, NO_SCORE = tl.constexpr(constants.FILL_BITS), tl.constexpr(constants.NO_SCORE)
STRAYS, CODE_LIMIT = tl.constexpr(constants.STRAYS), tl.constexpr(constants.CODE_LIMIT)
RECORD_BITS = tl.constexpr(15)  # An entry of the list of opened pages is the page, shifted by this, plus its record.
_FILL_MASK, _CLUSTER_MASK = (tl.constexpr(2**bits.value - 1) for bits in (FILL_BITS, RECORD_BITS - FILL_BITS))

CENTRE, MEAN, DEVIATION, MEAN_VALUE = map(tl.constexpr, range(4))  # Of a summary, and the first three of its logits.
LISTED, OPENED, FIXED, ALLOWANCE, REAL, IN_USE, PLAN_SIZE = map(tl.constexpr, range(7))  # A head's plan for this step.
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
def binary_logarithm(power):
    """By the float's exponent."""
    return (power.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127


@triton.jit
def stratum_bits(strata):
    """A stratum has 2 to this power places in a page."""
    return -binary_logarithm(strata) + PAGE_BITS


@triton.jit
def scored_pages(opened):
    """With empty ones, so that every stratum's scores are whole vectors of eight."""
    return tl.cdiv(opened, 4) * 4


@triton.jit
def encode_gaps(gaps, dtype: tl.constexpr):
    """Codes and steps, as `ops.two_level.codebook.encode` has them, of weighted gaps (rows, head size)."""
    step = (tl.max(tl.abs(gaps), 1) / CODE_LIMIT).to(dtype)
    digits = tl.floor(gaps / tl.where(step > 0, step.to(tl.float32), float("inf"))[:, None])
    halves = tl.minimum(tl.maximum(digits, -8.0), 7.0).reshape(gaps.shape[0], 2, gaps.shape[1] // 2)
    return tl.sum(tl.where(tl.arange(0, 2)[None, :, None] == 0, halves + 8, halves * 16), 1).to(tl.int8), step


@triton.jit
def load_plan(plans, head, term):
    return tl.load(plans + head * PLAN_SIZE + term, volatile=True)


@triton.jit
def logit_places(logits, head, term, cluster, clusters, LANES: tl.constexpr):
    return logits + ((head * 3 + term) * clusters + cluster[:, None]) * LANES + tl.arange(0, LANES)[None, :]


@triton.jit
def term_places(terms, head, term, LANES: tl.constexpr):
    return terms + (head * TERMS + term) * LANES + tl.arange(0, LANES)
