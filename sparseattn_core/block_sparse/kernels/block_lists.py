"""What the attention kernels read of a mask, made from its bits at each call: lists, biases and a schedule.

A whole model's lists would be five times the size of its bits, and one layer's take microseconds to make.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparseattn_core.block_sparse.kernels.tiles import count_multiprocessors
from sparseattn_core.jit import cdiv, with_fast_launch

_FIXED_COST = tl.constexpr(24)  # A row with nothing kept costs 1/24 of a dense one: mostly its pooled groups.
_HASTE = 2  # A row starts at least so many times its own duration before the end.
_WINDOW = tl.constexpr(4096)  # Rows before the last so many are far enough from the end.
_ROWS = tl.constexpr(16)


@triton.jit
def is_kept(row_bits, block, where):
    return (tl.load(row_bits + block // 8, where, other=0).to(tl.int32) >> (block % 8)) & 1


@triton.jit
def key_range(num_keys, masked, seq_len):
    """Where the keys in blocks end, and where all the keys end. `num_keys` is a `BlockMask`'s."""
    if num_keys is not None:
        masked = tl.load(num_keys)
        seq_len = masked
    return masked, seq_len


@with_fast_launch
@triton.jit(do_not_specialize=["blocks", "masks", "masked"])
def _list_kernel(
    bits, num_keys, log2_counts, lists, counts, biases, masks, blocks, masked, groups,
    BLOCK: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, IS_CAUSAL: tl.constexpr,
):  # fmt: skip
    """A program takes one row."""
    row, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    mask_head = batch % masks * tl.num_programs(1) + head
    row_bits, list_row = bits + (mask_head * blocks + row) * tl.cdiv(blocks, 8), mask_head * (blocks + 1) + row
    if batch < masks:
        whole_blocks, count = key_range(num_keys, masked, masked)[0] // BLOCK, 0
        for start in range(0, whole_blocks, WIDTH):  # A loop, so that one compilation serves every size.
            block = start + tl.arange(0, WIDTH)
            kept = is_kept(row_bits, block, block < tl.where(row < blocks, whole_blocks, 0))
            kept = tl.where(row < blocks, kept, (block < whole_blocks).to(tl.int32))
            tl.store(lists + list_row * blocks + count + tl.cumsum(kept, 0) - 1, block, kept != 0)
            count += tl.sum(kept, 0)
        tl.store(counts + list_row, count)
    if biases is not None:
        biases += ((batch * tl.num_programs(1) + head) * blocks + row) * groups
        for first in range(0, tl.where(row < blocks, groups, 0), 4 * WIDTH):
            group = first + tl.arange(0, 4 * WIDTH)
            is_dropped = is_kept(row_bits, group // (BLOCK // GROUP), group // (BLOCK // GROUP) < blocks) == 0
            if IS_CAUSAL:
                is_dropped &= group // (BLOCK // GROUP) < row
            log2 = tl.load(log2_counts + batch * groups + group, group < groups)
            tl.store(biases + group, tl.where(is_dropped, log2, float("-inf")), group < groups)


def list_blocks(
    bits: Tensor,
    num_keys: Tensor | None,
    log2_counts: Tensor | None,
    masked: int,
    block_size: int,
    group_size: int,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """For contiguous `bits` (masks, heads, blocks, bytes): each row's kept blocks, their count, and its biases.

    A short last block is not listed. Each head gets one more row, which lists every block, for exact queries.

    Given the groups' `log2_counts`, the biases (batch, heads, blocks, groups) are those, or -inf where the row keeps
    the group's block. Working this out in the attention kernel would make its pooled loop a quarter longer.
    """
    masks, num_heads, blocks, _ = bits.shape
    batch, groups = (masks, 0) if log2_counts is None else log2_counts.shape
    lists = bits.new_empty(masks * num_heads, blocks + 1, blocks, dtype=torch.int32)
    counts = bits.new_empty(masks * num_heads, blocks + 1, dtype=torch.int32)
    biases = None if log2_counts is None else log2_counts.new_empty(batch, num_heads, blocks, groups)
    _list_kernel[blocks + 1, num_heads, batch](
        bits, num_keys, log2_counts, lists, counts, biases, masks, blocks, masked, groups,
        BLOCK=block_size, GROUP=group_size, WIDTH=256, IS_CAUSAL=is_causal, num_warps=2,
    )  # fmt: skip
    return lists, counts, biases


@with_fast_launch
@triton.jit(do_not_specialize=["num_rows", "blocks", "lead"])
def _schedule_kernel(counts, schedule, num_rows, blocks, lead):
    """A program ranks a few rows among the last ones, by how long before the end each must start."""
    first = tl.program_id(0) * _ROWS
    others = num_rows - 1 - tl.arange(0, _WINDOW)  # From the last row back.
    kept = tl.load(counts + others + others // blocks, others >= 0, other=0)
    lengths = kept + tl.cdiv(blocks, _FIXED_COST)
    urgencies = tl.where(others >= 0, tl.maximum(tl.cumsum(lengths, 0) - lengths, lead * lengths), 0x7FFFFFFF)
    for row in range(first, tl.minimum(first + _ROWS, num_rows)):
        urgency = tl.sum(tl.where(others == row, urgencies, 0))
        later = tl.sum((urgencies - (others > row).to(tl.int32) < urgency).to(tl.int32))
        tl.store(schedule + tl.where(row < num_rows - _WINDOW, row, num_rows - 1 - later), row)


def schedule_rows(counts: Tensor) -> Tensor:
    """int32: the flat indices of a mask's rows, in the order in which the attention kernels start them.

    Head by head keeps a head's keys in the L2 cache, but a long row that starts late leaves the GPU idle while it
    ends. So a row goes earlier than its head only if it must, and near the end the longest rows come first.
    """
    blocks, at_once = counts.shape[1] - 1, 2 * count_multiprocessors(counts.device)
    schedule = counts.new_empty(len(counts) * blocks)
    _schedule_kernel[(cdiv(len(schedule), _ROWS.value),)](
        counts, schedule, len(schedule), blocks, _HASTE * at_once, num_warps=8
    )
    return schedule


def schedule_causal_rows(bits: Tensor, first_row: int, kv_group: int) -> Tensor:
    """The rows from `first_row` on. Heads that share keys run together, and the longest rows come first."""
    _, num_heads, blocks, _ = bits.shape
    rows = torch.arange(num_heads * blocks, dtype=torch.int32, device=bits.device).view(-1, kv_group, blocks)
    return rows[:, :, first_row:].flip(2).mT.flatten()
