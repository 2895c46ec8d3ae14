"""The cluster index as the kernels read it, and what they hand on to each other within a step."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from openattn_plugin.kernels import constants

PAGE_BITS, PAGE_SIZE = tl.constexpr(constants.PAGE_BITS), tl.constexpr(constants.PAGE_SIZE)
FILL_BITS, NO_SCORE = tl.constexpr(constants.FILL_BITS), tl.constexpr(constants.NO_SCORE)
OUTLIERS, CODE_LIMIT = tl.constexpr(constants.OUTLIERS), tl.constexpr(constants.CODE_LIMIT)
LEAST_SPREAD = tl.constexpr(constants.LEAST_SPREAD)
RECORD_BITS = tl.constexpr(15)  # An entry of the list of opened pages is the page, shifted by this, plus its record.
_FILL_MASK, _CLUSTER_MASK = (tl.constexpr(2**bits.value - 1) for bits in (FILL_BITS, RECORD_BITS - FILL_BITS))

# A cluster's summary has these four vectors. A step works out a logit from each of the first three.
CENTRE, MEAN, DEVIATION, MEAN_VALUE = map(tl.constexpr, range(4))
PROXY, LOGITS = map(tl.constexpr, (3, 4))  # From those follows a fourth, the logit of its unread tokens.
CLUSTER_TILE = tl.constexpr(32)  # The clusters whose summaries one program reads.
# A head's counters in one step: its opened pages, and the tokens in those; its sink and recent tokens; the tokens that
# it may choose; all its valid tokens; its clusters in use.
OPENED_PAGES, OPENED_TOKENS, NUM_FIXED, ALLOWANCE, NUM_VALID, USED_CLUSTERS, COUNTERS = map(tl.constexpr, range(7))
# A query's integer product with a code becomes a score by these terms.
QUERY_SCALE, OFFSET, NORMALISER, TERMS = map(tl.constexpr, range(4))


class IndexTensors(NamedTuple):
    """`TwoLevelIndex` describes them. `weights` is its codebook's."""

    layouts: Tensor
    sinks: Tensor
    weights: Tensor
    segments: Tensor
    counts: Tensor
    sums: Tensor
    summaries: Tensor
    covariances: Tensor
    covariance_scales: Tensor
    codes: Tensor
    code_scales: Tensor
    positions: Tensor
    first_pages: Tensor
    used_clusters: Tensor


@triton.jit
def reverse_bits(x):
    x = (x & 7) << 3 | (x >> 3 & 7)
    return (x & 9) << 2 | (x & 18) | (x >> 2 & 9)


@triton.jit
def read_entry(entry):
    """An opened page's first cell, its cluster, and the number of codes in it."""
    page = (entry.to(tl.uint32) >> RECORD_BITS).to(tl.int32)
    return page << PAGE_BITS, (entry >> FILL_BITS) & _CLUSTER_MASK, entry & _FILL_MASK


@triton.jit
def binary_logarithm(power):
    """Of a power of two, by the float's exponent."""
    return (power.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127


@triton.jit
def split_bits(num_splits):
    """A split has 2 to this power cells in each page."""
    return -binary_logarithm(num_splits) + PAGE_BITS


@triton.jit
def scored_pages(opened_pages):
    """Empty pages are added, so that every split's scores are whole vectors of eight."""
    return tl.cdiv(opened_pages, 4) * 4


@triton.jit
def encode_residuals(residuals, dtype: tl.constexpr):
    """Codes and scales of weighted residuals (tokens, head dim), as `two_level.codebook.encode` makes them."""
    scale = (tl.max(tl.abs(residuals), 1) / CODE_LIMIT).to(dtype)
    quantised = tl.floor(residuals / tl.where(scale > 0, scale.to(tl.float32), float("inf"))[:, None])
    halves = tl.minimum(tl.maximum(quantised, -8.0), 7.0).reshape(residuals.shape[0], 2, residuals.shape[1] // 2)
    return tl.sum(tl.where(tl.arange(0, 2)[None, :, None] == 0, halves + 8, halves * 16), 1).to(tl.int8), scale


@triton.jit
def load_counter(counters, head, counter):
    return tl.load(counters + head * COUNTERS + counter, volatile=True)


@triton.jit
def logit_pointers(logits, head, vector, cluster, num_clusters, LANES: tl.constexpr):
    return logits + ((head * LOGITS + vector) * num_clusters + cluster[:, None]) * LANES + tl.arange(0, LANES)[None, :]


@triton.jit
def term_pointers(terms, head, term, LANES: tl.constexpr):
    return terms + (head * TERMS + term) * LANES + tl.arange(0, LANES)


@triton.jit
def direction_pointers(directions, head, coordinate, HEAD_DIM: tl.constexpr, LANES: tl.constexpr):
    """For each query, the covariance times it: the direction in which values vary with its logits."""
    return directions + (head * HEAD_DIM + coordinate[:, None]) * LANES + tl.arange(0, LANES)[None, :]
