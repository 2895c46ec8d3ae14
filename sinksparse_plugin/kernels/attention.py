"""Hybrid attention in one running softmax.

Bound by the tensor cores. A program takes one tile of queries of one head through three loops:

1. the whole blocks that its row keeps, with no bounds and no bias, which is nearly all of the work;
2. the edge: a short last block, if kept, and the exact tokens, which follow it;
3. the pooled groups, each with the log of its count as a bias.

Programs run head by head, so that a head's keys stay in the L2 cache. Logits are in base 2.

Tracking each query's largest logit takes a third of the loop's instructions. bfloat16 weights have float32's range, so
the "fixed" pass measures logits from the largest among the query's neighbours, and never rescales. The "repair" pass
then redoes, with a running maximum, any tile that left the range. float16 takes one "running" pass.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from sinksparse_plugin.kernels.block_lists import is_kept, list_blocks
from sinksparse_plugin.kernels.pooling import pool, real_keys
from sinksparse_plugin.kernels.tiles import aligned, attention_tile, row_descriptor

# Totals within these bounds lost nothing to underflow, and left float32 room for the values that they weigh.
_LEAST_TOTAL = tl.constexpr(2.0**-60)
_GREATEST_TOTAL = tl.constexpr(2.0**80)


@triton.jit
def _logits(q, k, batch, head, start):
    keys = k.load([batch, head, start, 0])
    return tl.dot(q, keys.reshape(keys.shape[2], keys.shape[3]).T)


@triton.jit
def _accumulate(out, total, peak, q, k, v, batch, head, start, scale, bias, PASS: tl.constexpr):
    """Add the key tile at `start` to the softmax. `bias` is one value for each key, or None."""
    logits = _logits(q, k, batch, head, start)
    if bias is not None:
        logits, scale = logits * scale + bias[None, :], 1.0
    if PASS != "fixed":
        new_peak = tl.maximum(peak, tl.max(logits, 1) * scale)
        decay = tl.exp2(peak - new_peak)
        out, total, peak = out * decay[:, None], total * decay, new_peak
    weights = tl.exp2(logits * scale - peak[:, None])
    values = v.load([batch, head, start, 0])
    out = tl.dot(weights.to(q.dtype), values.reshape(values.shape[2], values.shape[3]), out)
    return out, total + tl.sum(weights, 1), peak


@triton.jit(do_not_specialize=["tokens", "masked", "mask_start", "heads", "heads_per_mask", "exact_programs"])
def _attention_kernel(
    q, k, v, pooled_k, pooled_v, log2_counts, bits, lists, counts, key_mask, places, result, out_of_range,
    batch_stride, head_stride, token_stride, heads, heads_per_mask, exact_programs,
    groups, tokens, masked, mask_start, scale,
    BLOCK: tl.constexpr, GROUP: tl.constexpr, COMPENSATION: tl.constexpr, HEAD: tl.constexpr, PASS: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HAS_MASK: tl.constexpr, MASK_IN_BLOCKS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    if PASS == "repair":  # noqa: SIM102 (only this pass compiles the load)
        if tl.load(out_of_range + program) == 0:
            return
    # The exact queries come first: they have the longest rows, and must not be what the launch ends on.
    is_exact = program < exact_programs
    place = tl.where(is_exact, program, program - exact_programs)
    tiles = tl.cdiv(tl.where(is_exact, tokens - masked, masked), QUERIES)
    first_query = tl.where(is_exact, masked, 0) + place % tiles * QUERIES
    head, batch = place // tiles % heads, place // tiles // heads
    blocks = tl.cdiv(masked, BLOCK)
    row = tl.where(is_exact, blocks, first_query // BLOCK)
    mask_head = (batch * heads_per_mask + head).to(tl.int64)
    row_bits = bits + (mask_head * blocks + row) * tl.cdiv(blocks, 8)
    list_row = mask_head * (blocks + 1) + row
    row_list = lists + list_row * blocks

    queries = q.load([batch, head, first_query, 0]).reshape(QUERIES, HEAD)
    out = tl.zeros([QUERIES, HEAD], tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    if PASS == "fixed":
        peak = tl.max(_logits(queries, k, batch, head, first_query), 1) * scale
    else:
        peak = tl.full([QUERIES], -1e30, tl.float32)  # Finite, so that a tile with no real key gives no NaN.
    lanes = tl.arange(0, KEYS)

    TILES: tl.constexpr = BLOCK // KEYS
    for step in range(tl.load(counts + list_row) * TILES):
        start = tl.load(row_list + step // TILES) * BLOCK + step % TILES * KEYS
        if MASK_IN_BLOCKS:
            bias = tl.where(real_keys(key_mask, batch, start + lanes, tokens, mask_start, tokens, True), 0.0, -math.inf)
            out, total, peak = _accumulate(out, total, peak, queries, k, v, batch, head, start, scale, bias, PASS)
        else:
            out, total, peak = _accumulate(out, total, peak, queries, k, v, batch, head, start, scale, None, PASS)

    keeps_last_block = is_exact | (is_kept(row_bits, blocks - 1, row < blocks) != 0)
    for start in tl.range(tl.where(keeps_last_block, masked // BLOCK * BLOCK, masked), tokens, KEYS, num_stages=1):
        bias = tl.where(real_keys(key_mask, batch, start + lanes, tokens, mask_start, tokens, HAS_MASK), 0.0, -math.inf)
        if COMPENSATION == "paper":  # It counts every token twice, and an exact token is a group of its own.
            bias += tl.where((start + lanes >= masked) & (row < blocks), 1.0, 0.0)
        out, total, peak = _accumulate(out, total, peak, queries, k, v, batch, head, start, scale, bias, PASS)

    if COMPENSATION != "none":
        for start in range(0, tl.where(is_exact, 0, groups), KEYS):
            bias = tl.load(log2_counts + batch * groups + start + lanes)
            if COMPENSATION == "disjoint":
                block = (start + lanes) // (BLOCK // GROUP)
                bias = tl.where(is_kept(row_bits, block, block < blocks) != 0, -math.inf, bias)
            out, total, peak = _accumulate(
                out, total, peak, queries, pooled_k, pooled_v, batch, head, start, scale, bias, PASS
            )

    positions = first_query + tl.arange(0, QUERIES)
    is_query = positions < tl.where(is_exact, tokens, masked)
    if places is not None:
        positions = tl.load(places + positions, is_query)
    offsets = batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride
    offsets += positions.to(tl.int64)[:, None] * token_stride + tl.arange(0, HEAD)
    tl.store(result + offsets, out * (1 / tl.where(total == 0, 1.0, total))[:, None], is_query[:, None])
    if PASS == "fixed":
        in_range = (total > _LEAST_TOTAL) & (total < _GREATEST_TOTAL)
        tl.store(out_of_range + program, tl.max((is_query & ~in_range).to(tl.int32), 0))


def hybrid_attention_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bits: Tensor,
    block_size: int,
    group_size: int,
    compensation: str,
    exact_tokens: int,
    key_mask: Tensor | None,
    places: Tensor | None = None,
) -> Tensor:
    batch, heads, tokens, head_size = q.shape
    masked = tokens - exact_tokens
    tile = attention_tile(q.device, block_size)
    q, k, v, bits = aligned(q), aligned(k), aligned(v), bits.contiguous()
    key_mask = None if key_mask is None else key_mask.contiguous()
    mask_start = tokens if key_mask is None else tokens - key_mask.shape[1]
    exact_programs = batch * heads * triton.cdiv(exact_tokens, tile.queries)
    programs = exact_programs + batch * heads * triton.cdiv(masked, tile.queries)
    result, out_of_range = torch.empty_like(q), q.new_empty(programs, dtype=torch.int32)
    with torch.cuda.device_of(q):
        lists, counts = list_blocks(bits, masked // block_size)
        pooled_k, pooled_v, log2_counts = k, v, None
        if compensation != "none":
            pooled_k, pooled_v, log2_counts = pool(k, v, key_mask, masked, group_size, tile.keys)
        descriptors = (
            row_descriptor(q, tile.queries),
            *(row_descriptor(x, tile.keys) for x in (k, v, pooled_k, pooled_v)),
        )
        for softmax_pass in ("running",) if q.dtype == torch.float16 else ("fixed", "repair"):
            _attention_kernel[(programs,)](
                *descriptors, log2_counts, bits, lists, counts, key_mask, places, result, out_of_range,
                *result.stride()[:3], heads, heads if len(bits) > 1 else 0, exact_programs,
                0 if log2_counts is None else pooled_k.shape[2], tokens, masked, mask_start,
                math.log2(math.e) / math.sqrt(head_size),
                BLOCK=block_size, GROUP=group_size, COMPENSATION=compensation, HEAD=head_size, PASS=softmax_pass,
                QUERIES=tile.queries, KEYS=tile.keys, HAS_MASK=key_mask is not None, MASK_IN_BLOCKS=mask_start < masked,
                num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip
    return result
