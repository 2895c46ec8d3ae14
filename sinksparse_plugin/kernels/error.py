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
from sinksparse_plugin.kernels.pooling import pool
from sinksparse_plugin.kernels.tiles import aligned, row_descriptor
from sparseattn_core.jit import with_fp_fusion

_QUERIES, _KEYS = 64, 64
_LIFT = tl.constexpr(10)  # Weights are 2¹⁰ times as large, which keeps small ones out of float16's subnormals.
_SQUARED_DROP = tl.constexpr(4.0**-_LIFT.value)


@with_fp_fusion
@triton.jit(do_not_specialize=["tokens", "masked"])
def _error_kernel(
    q, k, v, pooled_k, pooled_v, log2_counts, query_weights, key_mask, errors, groups, tokens, masked, scale, log2_cap,
    BLOCK: tl.constexpr, OWN_GROUPS: tl.constexpr, GROUPS: tl.constexpr, POOLED: tl.constexpr, HEAD: tl.constexpr,
    SAMPLES: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    first, head, batch = tl.program_id(0) * QUERIES, tl.program_id(1), tl.program_id(2)
    blocks = tl.cdiv(masked, BLOCK)
    queries = q.load([batch, head, first, 0]).reshape(QUERIES, HEAD)
    dense = tl.zeros([QUERIES, HEAD], tl.float32)
    total, peak = tl.zeros([QUERIES], tl.float32), tl.full([QUERIES], -1e30, tl.float32)
    for start in range(0, tokens, KEYS):
        logits = masked_logits(queries, k, key_mask, batch, head, start, tokens, tokens, scale, KEYS, HEAD)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = v.load([batch, head, start, 0]).reshape(KEYS, HEAD)
        dense = tl.dot(weights.to(queries.dtype), values, dense * decay[:, None])
        total, peak = total * decay + tl.sum(weights, 1), new_peak
    dense /= total[:, None]
    normaliser = (peak + tl.log2(total) - _LIFT)[:, None]

    sample, row = first + tl.arange(0, QUERIES), first // SAMPLES + tl.arange(0, QUERIES // SAMPLES)
    own_weights = tl.load(query_weights + batch * blocks * SAMPLES + sample, sample < blocks * SAMPLES, other=0.0)
    row_errors = errors + ((batch * tl.num_programs(1) + head).to(tl.int64) * blocks + row) * blocks
    for block in range(blocks):
        delta, mass = tl.zeros([QUERIES, HEAD], tl.float32), tl.zeros([QUERIES], tl.float32)
        for part in tl.static_range(BLOCK // KEYS):
            start = block * BLOCK + part * KEYS
            logits = masked_logits(queries, k, key_mask, batch, head, start, masked, tokens, scale, KEYS, HEAD)
            weights = tl.exp2(logits - normaliser).to(queries.dtype)
            delta = tl.dot(weights, v.load([batch, head, start, 0]).reshape(KEYS, HEAD), delta)
            mass += tl.sum(weights.to(tl.float32), 1)
        if POOLED:  # A product needs 16 groups, so those of later blocks are loaded too, and get no weight.
            start, lane = block * OWN_GROUPS, tl.arange(0, GROUPS)
            is_own = (lane < OWN_GROUPS) & (start + lane < groups)
            bias = tl.load(log2_counts + batch * groups + start + lane, is_own, other=float("-inf"))
            pooled = tl.dot(queries, pooled_k.load([batch, head, start, 0]).reshape(GROUPS, HEAD).T) * scale
            pooled = (-tl.exp2(tl.minimum(pooled + bias[None, :] - normaliser, log2_cap + _LIFT))).to(queries.dtype)
            delta = tl.dot(pooled, pooled_v.load([batch, head, start, 0]).reshape(GROUPS, HEAD), delta)
            mass += tl.sum(pooled.to(tl.float32), 1)
        delta -= mass[:, None] * dense
        by_query = tl.sum(delta * delta, 1) * own_weights * _SQUARED_DROP
        tl.store(row_errors + block, tl.sum(by_query.reshape(QUERIES // SAMPLES, SAMPLES), 1), row < blocks)


def block_error_triton(
    queries: Tensor,
    k: Tensor,
    v: Tensor,
    query_weights: Tensor,
    is_real: Tensor,
    masked: int,
    block_size: int,
    group_size: int,
    is_pooled: bool,
    cap: float,
) -> Tensor:
    batch, heads, tokens, head_size = k.shape
    blocks, own_groups = triton.cdiv(masked, block_size), block_size // group_size
    k, v, is_real, group_tile = aligned(k), aligned(v), is_real.contiguous(), max(own_groups, 16)
    errors = k.new_empty(batch, heads, blocks, blocks, dtype=torch.float32)
    with torch.cuda.device_of(k):
        pooled_k, pooled_v, log2_counts = pool(k, v, is_real, masked, group_size)
        _error_kernel[triton.cdiv(queries.shape[2], _QUERIES), heads, batch](
            row_descriptor(aligned(queries), _QUERIES), row_descriptor(k, _KEYS), row_descriptor(v, _KEYS),
            row_descriptor(pooled_k, group_tile), row_descriptor(pooled_v, group_tile), log2_counts,
            query_weights.float().contiguous(), is_real, errors, pooled_k.shape[2], tokens, masked,
            math.log2(math.e) / math.sqrt(head_size), math.log2(cap),
            BLOCK=block_size, OWN_GROUPS=own_groups, GROUPS=group_tile, POOLED=is_pooled, HEAD=head_size,
            SAMPLES=SAMPLES, QUERIES=_QUERIES, KEYS=_KEYS, num_warps=4, num_stages=1,
        )  # fmt: skip
    return errors
