"""Exact block mass, with nothing in memory but the output.

Bound by the exponentials. A program takes one query block of one head over the keys twice: once for each query's
log-normaliser, and once to sum the normalised weights of each key block. Logits are in base 2.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from sinksparse_plugin.kernels.pooling import real_keys
from sinksparse_plugin.kernels.tiles import aligned, row_descriptor
from sparseattn_core.jit import with_fp_fusion


@triton.jit
def masked_logits(
    queries, k, key_mask, batch, head, start, end, tokens, scale, BLOCK: tl.constexpr, HEAD: tl.constexpr
):
    is_real = real_keys(key_mask, batch, start + tl.arange(0, BLOCK), end, 0, tokens, True)
    keys = k.load([batch, head, start, 0]).reshape(BLOCK, HEAD)
    return tl.dot(queries, keys.T) * scale + tl.where(is_real, 0.0, -math.inf)[None, :]


@with_fp_fusion
@triton.jit(do_not_specialize=["tokens", "masked"])
def _mass_kernel(q, k, key_mask, sums, tokens, masked, scale, BLOCK: tl.constexpr, HEAD: tl.constexpr):
    row, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    blocks = tl.num_programs(0)
    queries = q.load([batch, head, row * BLOCK, 0]).reshape(BLOCK, HEAD)
    total = tl.zeros([BLOCK], tl.float32)
    peak = tl.full([BLOCK], -1e30, tl.float32)
    for start in range(0, tokens, BLOCK):
        logits = masked_logits(queries, k, key_mask, batch, head, start, tokens, tokens, scale, BLOCK, HEAD)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(logits - new_peak[:, None]), 1)
        peak = new_peak

    is_query = real_keys(key_mask, batch, row * BLOCK + tl.arange(0, BLOCK), masked, 0, tokens, True)
    row_sums = sums + ((batch * tl.num_programs(1) + head).to(tl.int64) * blocks + row) * blocks
    for block in range(blocks):
        logits = masked_logits(queries, k, key_mask, batch, head, block * BLOCK, masked, tokens, scale, BLOCK, HEAD)
        by_query = tl.sum(tl.exp2(logits - peak[:, None]), 1) / total
        tl.store(row_sums + block, tl.sum(tl.where(is_query, by_query, 0.0), 0))


def block_sums_triton(q: Tensor, k: Tensor, is_real: Tensor, block_size: int, masked: int) -> Tensor:
    """Softmax weights summed over each pair of blocks of the first `masked` tokens: (batch, heads, blocks, blocks)."""
    batch, heads, tokens, head_size = q.shape
    blocks = triton.cdiv(masked, block_size)
    sums = q.new_empty(batch, heads, blocks, blocks, dtype=torch.float32)
    with torch.cuda.device_of(q):
        _mass_kernel[blocks, heads, batch](
            row_descriptor(aligned(q), block_size), row_descriptor(aligned(k), block_size), is_real.contiguous(), sums,
            tokens, masked, math.log2(math.e) / math.sqrt(head_size),
            BLOCK=block_size, HEAD=head_size, num_warps=block_size // 16, num_stages=2,
        )  # fmt: skip
    return sums
