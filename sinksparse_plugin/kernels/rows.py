"""What both attention kernels agree on: which row of blocks a turn takes, what it attends to, and when it is redone."""

import math

import triton
import triton.language as tl

from sinksparse_plugin.kernels.block_lists import is_kept
from sinksparse_plugin.kernels.pooling import real_keys

# Totals within these bounds lost nothing to underflow, and left float32 room for the values that they weigh.
_LEAST_TOTAL = tl.constexpr(2.0**-60)
_GREATEST_TOTAL = tl.constexpr(2.0**80)


@triton.jit
def find_row(
    turn, bits, lists, counts, schedule, heads, heads_per_mask, exact_turns, rows, groups, tokens, masked,
    BLOCK: tl.constexpr, COMPENSATION: tl.constexpr,
):  # fmt: skip
    """Its batch, head and first query, its list of whole blocks and their number, the first key of its edge, the
    groups that it pools, and its row of their biases."""
    # The exact queries come first: they have the longest rows, and must not be what the launch ends on.
    is_exact, scheduled = turn < exact_turns, tl.maximum(turn - exact_turns, 0)
    place = tl.where(is_exact, turn, scheduled // rows * rows + tl.load(schedule + scheduled % rows))
    blocks = tl.cdiv(masked, BLOCK)
    own_blocks = tl.where(is_exact, tl.cdiv(tokens - masked, BLOCK), blocks)
    first_query = tl.where(is_exact, masked, 0) + place % own_blocks * BLOCK
    head, batch = place // own_blocks % heads, place // own_blocks // heads
    row = tl.where(is_exact, blocks, place % own_blocks)
    mask_head = (batch * heads_per_mask + head).to(tl.int64)
    row_bits = bits + (mask_head * blocks + row) * tl.cdiv(blocks, 8)
    list_row = mask_head * (blocks + 1) + row
    kept = tl.load(counts + list_row)
    keeps_last_block = is_exact | (is_kept(row_bits, blocks - 1, row < blocks) != 0)
    edge = tl.where(keeps_last_block, masked // BLOCK * BLOCK, masked)
    pools_nothing, bias_row = is_exact, batch
    if COMPENSATION == "disjoint":
        pools_nothing, bias_row = is_exact | (keeps_last_block & (kept == masked // BLOCK)), place
    return batch, head, first_query, lists + list_row * blocks, kept, edge, tl.where(pools_nothing, 0, groups), bias_row


@triton.jit
def edge_biases(
    keys, edge, first_query, key_mask, batch, tokens, masked, mask_start,
    COMPENSATION: tl.constexpr, HAS_MASK: tl.constexpr,
):  # fmt: skip
    is_seen = real_keys(key_mask, batch, keys, tokens, mask_start, tokens, HAS_MASK)
    biases = tl.where(is_seen & (keys >= edge), 0.0, -math.inf)
    if COMPENSATION == "paper":  # It counts every token twice, and an exact token is a group of its own.
        biases += tl.where((keys >= masked) & (first_query < masked), 1.0, 0.0)
    return biases


@triton.jit
def is_query(positions, first_query, tokens, masked):
    return positions < tl.where(first_query < masked, masked, tokens)


@triton.jit
def is_in_range(total):
    return (total > _LEAST_TOTAL) & (total < _GREATEST_TOTAL)
