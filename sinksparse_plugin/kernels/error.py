"""Block error, with nothing in memory but the output.

Bound by the tensor cores. A program takes the sampled queries of four blocks of one head over the keys twice: once for
their dense outputs and normalisers, and once for each key block's δ. Logits are in base 2.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from sinksparse_plugin.kernels.constants import SAMPLES
from sinksparse_plugin.kernels.mass import masked_logits
from sparseattn_core.block_sparse.kernels.pooling import pool
from sparseattn_core.block_sparse.kernels.tiles import aligned, token_descriptor
from sparseattn_core.jit import with_fp_fusion

_QUERIES, _KEYS = 64, 64
_LIFT = tl.constexpr(10)  # Weights are 2¹⁰ times as large, which keeps small ones out of float16's subnormals.
_SQUARED_DROP = tl.constexpr(4.0**-_LIFT.value)


@with_fp_fusion
@triton.jit(do_not_specialize=["seq_len", "masked"])
def _error_kernel(
    q, k, v, pooled_k, pooled_v, log2_counts, query_weights, key_mask, errors, groups, seq_len, masked, scale, log2_cap,
    BLOCK: tl.constexpr, BLOCK_GROUPS: tl.constexpr, GROUPS: tl.constexpr, POOLED: tl.constexpr, HEAD_DIM: tl.constexpr,
    SAMPLES: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    first, head, batch = tl.program_id(0) * QUERIES, tl.program_id(1), tl.program_id(2)
    blocks = tl.cdiv(masked, BLOCK)
    queries = q.load([batch, head, first, 0]).reshape(QUERIES, HEAD_DIM)
    dense = tl.zeros([QUERIES, HEAD_DIM], tl.float32)
    denominator, running_max = tl.zeros([QUERIES], tl.float32), tl.full([QUERIES], -1e30, tl.float32)
    for start in range(0, seq_len, KEYS):
        logits = masked_logits(queries, k, key_mask, batch, head, start, seq_len, seq_len, scale, KEYS, HEAD_DIM)
        new_max = tl.maximum(running_max, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - new_max[:, None]), tl.exp2(running_max - new_max)
        values = v.load([batch, head, start, 0]).reshape(KEYS, HEAD_DIM)
        dense = tl.dot(weights.to(queries.dtype), values, dense * decay[:, None])
        denominator, running_max = denominator * decay + tl.sum(weights, 1), new_max
    dense /= denominator[:, None]
    normaliser = (running_max + tl.log2(denominator) - _LIFT)[:, None]

    sample, row = first + tl.arange(0, QUERIES), first // SAMPLES + tl.arange(0, QUERIES // SAMPLES)
    sample_weights = tl.load(query_weights + batch * blocks * SAMPLES + sample, sample < blocks * SAMPLES, other=0.0)
    row_errors = errors + ((batch * tl.num_programs(1) + head).to(tl.int64) * blocks + row) * blocks
    for block in range(blocks):
        delta, mass = tl.zeros([QUERIES, HEAD_DIM], tl.float32), tl.zeros([QUERIES], tl.float32)
        for part in tl.static_range(BLOCK // KEYS):
            start = block * BLOCK + part * KEYS
            logits = masked_logits(queries, k, key_mask, batch, head, start, masked, seq_len, scale, KEYS, HEAD_DIM)
            weights = tl.exp2(logits - normaliser).to(queries.dtype)
            delta = tl.dot(weights, v.load([batch, head, start, 0]).reshape(KEYS, HEAD_DIM), delta)
            mass += tl.sum(weights.to(tl.float32), 1)
        if POOLED:  # A product needs 16 groups, so those of later blocks are loaded too, and get no weight.
            start, lane = block * BLOCK_GROUPS, tl.arange(0, GROUPS)
            is_in_block = (lane < BLOCK_GROUPS) & (start + lane < groups)
            bias = tl.load(log2_counts + batch * groups + start + lane, is_in_block, other=float("-inf"))
            pooled = tl.dot(queries, pooled_k.load([batch, head, start, 0]).reshape(GROUPS, HEAD_DIM).T) * scale
            pooled = (-tl.exp2(tl.minimum(pooled + bias[None, :] - normaliser, log2_cap + _LIFT))).to(queries.dtype)
            delta = tl.dot(pooled, pooled_v.load([batch, head, start, 0]).reshape(GROUPS, HEAD_DIM), delta)
            mass += tl.sum(pooled.to(tl.float32), 1)
        delta -= mass[:, None] * dense
        by_query = tl.sum(delta * delta, 1) * sample_weights * _SQUARED_DROP
        tl.store(row_errors + block, tl.sum(by_query.reshape(QUERIES // SAMPLES, SAMPLES), 1), row < blocks)


def block_error_triton(
    queries: Tensor,
    k: Tensor,
    v: Tensor,
    query_weights: Tensor,
    valid_mask: Tensor,
    masked: int,
    block_size: int,
    group_size: int,
    is_pooled: bool,
    cap: float,
) -> Tensor:
    batch, num_heads, seq_len, head_dim = k.shape
    blocks, block_groups = triton.cdiv(masked, block_size), block_size // group_size
    k, v, valid_mask, group_tile = aligned(k), aligned(v), valid_mask.contiguous(), max(block_groups, 16)
    errors = k.new_empty(batch, num_heads, blocks, blocks, dtype=torch.float32)
    with torch.cuda.device_of(k):
        means, log2_counts = pool(k, v, valid_mask, masked, group_size)
        pooled_k, pooled_v = means.k, means.v
        _error_kernel[triton.cdiv(queries.shape[2], _QUERIES), num_heads, batch](
            token_descriptor(aligned(queries), _QUERIES), token_descriptor(k, _KEYS), token_descriptor(v, _KEYS),
            token_descriptor(pooled_k, group_tile), token_descriptor(pooled_v, group_tile), log2_counts,
            query_weights.float().contiguous(), valid_mask, errors, pooled_k.shape[2], seq_len, masked,
            math.log2(math.e) / math.sqrt(head_dim), math.log2(cap),
            BLOCK=block_size, BLOCK_GROUPS=block_groups, GROUPS=group_tile, POOLED=is_pooled, HEAD_DIM=head_dim,
            SAMPLES=SAMPLES, QUERIES=_QUERIES, KEYS=_KEYS, num_warps=4, num_stages=1,
        )  # fmt: skip
    return errors
