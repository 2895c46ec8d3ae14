"""Exact block mass, with nothing in memory but the output.

Bound by the exponentials. A program takes one query block of one head over the keys twice: once for each query's
log-normaliser, and once to sum the normalised weights of each key block. Logits are in base 2.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparseattn_core.block_sparse.kernels.pooling import valid_keys
from sparseattn_core.block_sparse.kernels.tiles import aligned, token_descriptor
from sparseattn_core.jit import with_fp_fusion


@triton.jit
def masked_logits(
    queries, k, key_mask, batch, head, start, end, seq_len, scale, BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr
):
    valid_mask = valid_keys(key_mask, batch, start + tl.arange(0, BLOCK), end, 0, seq_len, True)
    keys = k.load([batch, head, start, 0]).reshape(BLOCK, HEAD_DIM)
    return tl.dot(queries, keys.T) * scale + tl.where(valid_mask, 0.0, -math.inf)[None, :]


@with_fp_fusion
@triton.jit(do_not_specialize=["seq_len", "masked"])
def _mass_kernel(q, k, key_mask, sums, seq_len, masked, scale, BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr):
    row, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    blocks = tl.num_programs(0)
    queries = q.load([batch, head, row * BLOCK, 0]).reshape(BLOCK, HEAD_DIM)
    denominator = tl.zeros([BLOCK], tl.float32)
    running_max = tl.full([BLOCK], -1e30, tl.float32)
    for start in range(0, seq_len, BLOCK):
        logits = masked_logits(queries, k, key_mask, batch, head, start, seq_len, seq_len, scale, BLOCK, HEAD_DIM)
        new_max = tl.maximum(running_max, tl.max(logits, 1))
        denominator = denominator * tl.exp2(running_max - new_max) + tl.sum(tl.exp2(logits - new_max[:, None]), 1)
        running_max = new_max

    is_query = valid_keys(key_mask, batch, row * BLOCK + tl.arange(0, BLOCK), masked, 0, seq_len, True)
    row_sums = sums + ((batch * tl.num_programs(1) + head).to(tl.int64) * blocks + row) * blocks
    for block in range(blocks):
        logits = masked_logits(
            queries, k, key_mask, batch, head, block * BLOCK, masked, seq_len, scale, BLOCK, HEAD_DIM
        )
        # Two axes are kept, since Triton can't compile this sum over one for Blackwell.
        by_query = tl.sum(tl.exp2(logits - running_max[:, None]), 1)[:, None] / denominator[:, None]
        total = tl.sum(tl.where(is_query[:, None], by_query, 0.0), 0)
        tl.store(row_sums + block + tl.arange(0, 1), total)


def block_sums_triton(q: Tensor, k: Tensor, valid_mask: Tensor, block_size: int, masked: int) -> Tensor:
    """Softmax weights summed over each pair of blocks of the first `masked` tokens: (batch, heads, blocks, blocks)."""
    batch, num_heads, seq_len, head_dim = q.shape
    blocks = triton.cdiv(masked, block_size)
    sums = q.new_empty(batch, num_heads, blocks, blocks, dtype=torch.float32)
    with torch.cuda.device_of(q):
        _mass_kernel[blocks, num_heads, batch](
            token_descriptor(aligned(q), block_size), token_descriptor(aligned(k), block_size),
            valid_mask.contiguous(), sums, seq_len, masked, math.log2(math.e) / math.sqrt(head_dim),
            BLOCK=block_size, HEAD_DIM=head_dim, num_warps=block_size // 16, num_stages=2,
        )  # fmt: skip
    return sums
