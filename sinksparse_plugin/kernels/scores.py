"""Scoring blocks, and keeping the best. `selection/reference.py` says what each function gives. Bound by latency.

The threshold is found by a radix select on the scores' upper 16 bits: a histogram of their exponents, and then one of
the mantissas at the exponent where the count is reached.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sinksparse_plugin.kernels import constants
from sinksparse_plugin.kernels.blocks import Blocks
from sinksparse_plugin.kernels.mean_queries import row_denominators
from sparseattn_core.block_sparse.kernels.block_lists import key_range
from sparseattn_core.block_sparse.kernels.constants import GROUPS_IN_BLOCK
from sparseattn_core.jit import cdiv, with_fast_launch

_GROUPS, _MASS_WEIGHT = tl.constexpr(GROUPS_IN_BLOCK), tl.constexpr(constants.MASS_WEIGHT)
_BINS, _WIDTH, _CHUNK = tl.constexpr(256), tl.constexpr(256), tl.constexpr(2048)


@triton.jit
def _best_so_far(best, values, start):
    """The largest value and its column, as one integer that orders as the values do. They are not negative."""
    columns = start + tl.arange(0, _WIDTH)
    return tl.maximum(best, tl.max(values.to(tl.int32, bitcast=True).to(tl.int64) << 32 | (0x7FFFFFFF - columns)))


@with_fast_launch
@triton.jit(do_not_specialize=["num_rows", "num_blocks", "num_columns", "masked"])
def _score_kernel(
    masses, pooled_masses, spreads, variances, num_keys, scores, references, num_groups, num_rows, num_blocks,
    num_columns, masked, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one row."""
    row, head, member = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, _GROUPS)[:, None]
    first = (head * num_blocks + row) * _GROUPS * num_columns
    dense = row_denominators(masses + first, None, None, num_blocks, num_columns)[:, None]
    spread = tl.load(spreads + head * num_groups + row * _GROUPS + member)
    filled = tl.where(row < num_rows, tl.cdiv(key_range(num_keys, masked, masked)[0], BLOCK), 0)
    scores += (head * num_blocks + row) * num_blocks
    best, heaviest = tl.full([], 0x7FFFFFFF, tl.int64), tl.full([], 0x7FFFFFFF, tl.int64)
    for start in range(0, num_blocks, _WIDTH):
        block = start + tl.arange(0, _WIDTH)
        places, is_filled = first + member * num_columns + block[None, :], block[None, :] < filled
        mass = tl.exp2(tl.load(masses + places, is_filled, other=float("-inf")) - dense)
        missed = mass - tl.exp2(
            tl.minimum(tl.load(pooled_masses + places, is_filled, other=float("-inf")) - dense, 0.0)
        )
        variance = tl.sum(
            tl.load(variances + head * num_groups + block[None, :] * _GROUPS + member, is_filled, other=0.0), 0
        )
        score = tl.sum(spread * (missed * missed + _MASS_WEIGHT * mass * mass), 0) * variance
        score, mass = tl.where(score > 0, tl.minimum(score, 3e38), 0.0), tl.sum(mass, 0)  # A NaN becomes 0.
        tl.store(scores + block, tl.where(block < filled, score, -1.0), block < num_blocks)
        best, heaviest = _best_so_far(best, score, start), _best_so_far(heaviest, tl.where(mass > 0, mass, 0.0), start)
    tl.debug_barrier()
    tl.store(scores + (0x7FFFFFFF - best.to(tl.int32)), float("inf"), filled > 0)
    tl.store(references + head * num_blocks + row, 0x7FFFFFFF - heaviest.to(tl.int32))


def score_blocks(
    masses: tuple[Tensor, Tensor], spreads: Tensor, variances: Tensor, blocks: Blocks, num_rows: int
) -> tuple[Tensor, Tensor]:
    (num_heads, num_groups), num_blocks = spreads.shape, blocks.num_blocks
    scores = spreads.new_empty(num_heads, num_blocks, num_blocks)
    references = spreads.new_empty(num_heads, num_blocks, dtype=torch.int32)
    _score_kernel[num_blocks, num_heads](
        *masses, spreads, variances, blocks.num_keys, scores, references, num_groups, num_rows, num_blocks,
        blocks.num_columns, blocks.masked, BLOCK=blocks.block_size, num_warps=2,
    )  # fmt: skip
    return scores, references


@triton.jit
def _cut(histogram, wanted):
    """The bin where the `wanted` largest end, how many of them lie in it, and how many it has."""
    bins = tl.arange(0, _BINS)
    cut = tl.max(tl.where(tl.cumsum(histogram, 0, reverse=True) >= wanted, bins, 0))
    return cut, wanted - tl.sum(tl.where(bins > cut, histogram, 0)), tl.sum(tl.where(bins == cut, histogram, 0))


@triton.jit
def _cut_exponents(histograms, density):
    histogram = tl.load(histograms + tl.arange(0, _BINS))
    return _cut(histogram, (tl.sum(histogram) * density + 0.5).to(tl.int32))


@triton.jit
def _upper_bits(scores, places, where):
    """They are negative where there is no pair of blocks."""
    return tl.load(scores + places, where, other=-1.0).to(tl.int32, bitcast=True) >> 15


@with_fast_launch
@triton.jit(do_not_specialize=["num_scores"])
def _histogram_kernel(scores, histograms, num_scores, density, OF_MANTISSAS: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * _CHUNK + tl.arange(0, _CHUNK)
    upper = _upper_bits(scores, places, places < num_scores)
    if OF_MANTISSAS:
        counts = tl.histogram(upper & 255, _BINS, upper >> 8 == _cut_exponents(histograms, density)[0])
    else:
        counts = tl.histogram(upper >> 8 & 255, _BINS, upper >= 0)
    tl.atomic_add(histograms + OF_MANTISSAS * _BINS + tl.arange(0, _BINS), counts, counts > 0, sem="relaxed")


@with_fast_launch
@triton.jit(do_not_specialize=["num_blocks"])
def _keep_kernel(scores, histograms, bits, num_blocks, density):
    """A program takes one row."""
    row, num_bytes = tl.program_id(0).to(tl.int64), tl.cdiv(num_blocks, 8)
    exponent, wanted, _ = _cut_exponents(histograms, density)
    mantissa, wanted, ties = _cut(tl.load(histograms + _BINS + tl.arange(0, _BINS)), wanted)
    for start in range(0, num_bytes, 32):
        byte, bit = start + tl.arange(0, 32), tl.arange(0, 8)[None, :]
        places = row * num_blocks + byte[:, None] * 8 + bit
        upper, cut = _upper_bits(scores, places, byte[:, None] * 8 + bit < num_blocks), exponent << 8 | mantissa
        # Under sharp attention most scores underflow, and tie at zero. The golden ratio picks a share of those evenly.
        wins_tie = (places * 40503 & 65535) * ties < wanted.to(tl.int64) << 16
        keeps = (upper > cut) | ((upper == cut) & wins_tie) | (upper == 0xFF00)  # That is infinity.
        tl.store(bits + row * num_bytes + byte, tl.sum(keeps.to(tl.int32) << bit, 1), byte < num_bytes)


def keep_best(scores: Tensor, density: float) -> Tensor:
    (num_heads, num_blocks, _), scores, density = scores.shape, scores.contiguous(), float(density)
    histograms = scores.new_zeros(2, _BINS.value, dtype=torch.int32)
    for of_mantissas in (0, 1):
        _histogram_kernel[(cdiv(scores.numel(), _CHUNK.value),)](
            scores, histograms, scores.numel(), density, of_mantissas
        )
    bits = scores.new_empty(1, num_heads, num_blocks, cdiv(num_blocks, 8), dtype=torch.uint8)
    _keep_kernel[(num_heads * num_blocks,)](scores, histograms, bits, num_blocks, density, num_warps=1)
    return bits
