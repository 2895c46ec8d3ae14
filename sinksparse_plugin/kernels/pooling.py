"""Mean-pooled keys and values.

Bound by reading K and V once. A program pools 128 tokens of one head. The output is filled up to whole key tiles
with groups of weight zero, so that the attention kernel needs no bounds there.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sinksparse_plugin.kernels.tiles import row_descriptor

_TOKENS = 128


@triton.jit
def real_keys(key_mask, batch, positions, end, mask_start, tokens, HAS_MASK: tl.constexpr):
    """Which positions are before `end` and not padding. `key_mask` covers the tokens from `mask_start` on."""
    is_real = positions < end
    if HAS_MASK:
        offsets = batch * (tokens - mask_start) + positions - mask_start
        is_real &= tl.load(key_mask + offsets, is_real & (positions >= mask_start), other=1) != 0
    return is_real


@triton.jit
def _group_means(rows, is_real, counts, GROUP: tl.constexpr, TOKENS: tl.constexpr, HEAD: tl.constexpr):
    rows = tl.where(is_real[:, None], rows.reshape(TOKENS, HEAD).to(tl.float32), 0.0)
    return tl.sum(rows.reshape(TOKENS // GROUP, GROUP, HEAD), 1) / tl.maximum(counts, 1.0)[:, None]


@triton.jit(do_not_specialize=["tokens", "masked", "mask_start"])
def _pool_kernel(
    k, v, key_mask, pooled_k, pooled_v, log2_counts, groups, tokens, masked, mask_start,
    GROUP: tl.constexpr, TOKENS: tl.constexpr, HEAD: tl.constexpr, HAS_MASK: tl.constexpr,
):  # fmt: skip
    start, head, batch = tl.program_id(0) * TOKENS, tl.program_id(1), tl.program_id(2)
    is_real = real_keys(key_mask, batch, start + tl.arange(0, TOKENS), masked, mask_start, tokens, HAS_MASK)
    counts = tl.sum(is_real.to(tl.float32).reshape(TOKENS // GROUP, GROUP), 1)
    group = start // GROUP + tl.arange(0, TOKENS // GROUP)
    rows = (batch * tl.num_programs(1) + head).to(tl.int64) * groups + group
    offsets = rows[:, None] * HEAD + tl.arange(0, HEAD)
    tl.store(pooled_k + offsets, _group_means(k.load([batch, head, start, 0]), is_real, counts, GROUP, TOKENS, HEAD))
    tl.store(pooled_v + offsets, _group_means(v.load([batch, head, start, 0]), is_real, counts, GROUP, TOKENS, HEAD))
    if head == 0:
        log2 = tl.where(counts > 0, tl.log2(tl.maximum(counts, 1.0)), float("-inf"))
        tl.store(log2_counts + batch * groups + group, log2)


def pool(
    k: Tensor, v: Tensor, key_mask: Tensor | None, masked: int, group_size: int, key_tile: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Pool the first `masked` tokens: keys and values (batch, heads, groups, size), log2 counts (batch, groups)."""
    batch, heads, tokens, head_size = k.shape
    span = max(key_tile * group_size, _TOKENS)
    groups = triton.cdiv(masked, span) * span // group_size
    pooled_k, pooled_v = k.new_empty(2, batch, heads, groups, head_size)
    log2_counts = k.new_empty(batch, groups, dtype=torch.float32)
    mask_start = tokens if key_mask is None else tokens - key_mask.shape[1]
    _pool_kernel[groups * group_size // _TOKENS, heads, batch](
        row_descriptor(k, _TOKENS), row_descriptor(v, _TOKENS), key_mask, pooled_k, pooled_v, log2_counts,
        groups, tokens, masked, mask_start,
        GROUP=group_size, TOKENS=_TOKENS, HEAD=head_size, HAS_MASK=mask_start < masked,
    )  # fmt: skip
    return pooled_k, pooled_v, log2_counts
