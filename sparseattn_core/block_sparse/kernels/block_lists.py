"""Lists of kept key blocks, and each row's biases of the pooled groups, made from the mask's bits at each call.

A whole model's lists would be five times the size of its bits, and one layer's take microseconds to make.
A program takes one row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparseattn_core.jit import with_fp_fusion


@triton.jit
def is_kept(row_bits, block, where):
    return (tl.load(row_bits + block // 8, where, other=0).to(tl.int32) >> (block % 8)) & 1


@with_fp_fusion
@triton.jit(do_not_specialize=["blocks", "whole_blocks"])
def _list_kernel(bits, lists, counts, blocks, whole_blocks, WIDTH: tl.constexpr):
    row, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row_bits, list_row, count = bits + (head * blocks + row) * tl.cdiv(blocks, 8), head * (blocks + 1) + row, 0
    for start in range(0, whole_blocks, WIDTH):  # A loop, so that one compilation serves every size.
        block = start + tl.arange(0, WIDTH)
        kept = is_kept(row_bits, block, block < tl.where(row < blocks, whole_blocks, 0))
        kept = tl.where(row < blocks, kept, (block < whole_blocks).to(tl.int32))
        tl.store(lists + list_row * blocks + count + tl.cumsum(kept, 0) - 1, block, kept != 0)
        count += tl.sum(kept, 0)
    tl.store(counts + list_row, count)


def list_blocks(bits: Tensor, whole_blocks: int) -> tuple[Tensor, Tensor]:
    """For contiguous `bits` (masks, heads, blocks, bytes), each row's kept blocks and their count.

    A short last block is not listed. Each head gets one more row, which lists every block, for exact queries.
    """
    masks, num_heads, blocks, _ = bits.shape
    lists = bits.new_empty(masks * num_heads, blocks + 1, blocks, dtype=torch.int32)
    counts = bits.new_empty(masks * num_heads, blocks + 1, dtype=torch.int32)
    _list_kernel[blocks + 1, masks * num_heads](bits, lists, counts, blocks, whole_blocks, WIDTH=256, num_warps=1)
    return lists, counts


@with_fp_fusion
@triton.jit(do_not_specialize=["blocks", "heads_per_mask"])
def _bias_kernel(bits, log2_counts, biases, blocks, heads_per_mask, groups, GROUPS: tl.constexpr, WIDTH: tl.constexpr):
    row, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    row_bits = bits + ((batch * heads_per_mask + head) * blocks + row) * tl.cdiv(blocks, 8)
    biases += ((batch * tl.num_programs(1) + head) * blocks + row) * groups
    for start in range(0, groups, WIDTH):
        group = start + tl.arange(0, WIDTH)
        is_dropped = is_kept(row_bits, group // GROUPS, group // GROUPS < blocks) == 0
        log2 = tl.load(log2_counts + batch * groups + group, group < groups)
        tl.store(biases + group, tl.where(is_dropped, log2, float("-inf")), group < groups)


def disjoint_biases(bits: Tensor, log2_counts: Tensor, groups_in_block: int) -> Tensor:
    """(batch, heads, blocks, groups): each group's log2 count, or -inf where the row keeps its block.

    Working this out in the attention kernel would make its pooled loop a quarter longer.
    """
    (masks, num_heads, blocks, _), (batch, groups) = bits.shape, log2_counts.shape
    biases = log2_counts.new_empty(batch, num_heads, blocks, groups)
    _bias_kernel[blocks, num_heads, batch](
        bits, log2_counts, biases, blocks, num_heads if masks > 1 else 0, groups, GROUPS=groups_in_block, WIDTH=512
    )
    return biases
