"""Mean-pooled keys and values.

Bound by reading K and V once. A program sums 16 groups of one head, member by member, so that no sum crosses threads.
The output is filled up to whole key tiles with groups of weight zero, so that the attention kernel needs no bounds.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparseattn_core.block_sparse.kernels.operands import Groups, Operands
from sparseattn_core.block_sparse.kernels.tiles import KEYS
from sparseattn_core.jit import cdiv, with_fast_launch

_GROUPS = 16


def empty_groups(k: Tensor, groups: int, has_queries: bool = False) -> Groups:
    means = k.new_empty(2 + has_queries, *k.shape[:2], groups, k.shape[3]).unbind()
    return Groups(Operands(means[0], *means[-2:]), k.new_empty(len(k), groups, dtype=torch.float32))


def count_groups(masked: int, group_size: int) -> int:
    return cdiv(masked, KEYS * group_size) * KEYS


@triton.jit
def valid_keys(key_mask, batch, positions, end, mask_start, seq_len, HAS_MASK: tl.constexpr):
    """Which positions are before `end` and not padding. `key_mask` covers the tokens from `mask_start` on."""
    valid_mask = positions < end
    if HAS_MASK:
        offsets = batch * (seq_len - mask_start) + positions - mask_start
        valid_mask &= tl.load(key_mask + offsets, valid_mask & (positions >= mask_start), other=1) != 0
    return valid_mask


@with_fast_launch
@triton.jit(do_not_specialize=["seq_len", "masked", "mask_start"])
def _pool_kernel(
    k, v, key_mask, pooled_k, pooled_v, log2_counts, k_strides, v_strides, groups, seq_len, masked, mask_start,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, HEAD_DIM: tl.constexpr, HAS_MASK: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None]
    head, batch = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    k += batch * k_strides[0] + head * k_strides[1] + tl.arange(0, HEAD_DIM)[None, :]
    v += batch * v_strides[0] + head * v_strides[1] + tl.arange(0, HEAD_DIM)[None, :]
    key_sums, value_sums = tl.zeros([GROUPS, HEAD_DIM], tl.float32), tl.zeros([GROUPS, HEAD_DIM], tl.float32)
    counts = tl.zeros([GROUPS, 1], tl.float32)
    for member in tl.range(GROUP, loop_unroll_factor=4):
        positions = group.to(tl.int64) * GROUP + member
        valid_mask = valid_keys(key_mask, batch, positions, masked, mask_start, seq_len, HAS_MASK)
        key_sums += tl.load(k + positions * k_strides[2], valid_mask, other=0.0)
        value_sums += tl.load(v + positions * v_strides[2], valid_mask, other=0.0)
        counts += valid_mask.to(tl.float32)
    offsets = ((batch * tl.num_programs(1) + head) * groups + group) * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    tl.store(pooled_k + offsets, key_sums / tl.maximum(counts, 1.0))
    tl.store(pooled_v + offsets, value_sums / tl.maximum(counts, 1.0))
    if head == 0:
        log2 = tl.where(counts > 0, tl.log2(tl.maximum(counts, 1.0)), float("-inf"))
        tl.store(log2_counts + batch * groups + group, log2)


def pool(k: Tensor, v: Tensor, key_mask: Tensor | None, masked: int, group_size: int) -> Groups:
    """Pool the first `masked` tokens."""
    batch, num_heads, seq_len, head_dim = k.shape
    pooled = empty_groups(k, groups := count_groups(masked, group_size))
    mask_start = seq_len if key_mask is None else seq_len - key_mask.shape[1]
    _pool_kernel[groups // _GROUPS, num_heads, batch](
        k, v, key_mask, *pooled.means[1:3], pooled.log2_counts, k.stride()[:3], v.stride()[:3], groups, seq_len, masked,
        mask_start,
        GROUP=group_size, GROUPS=_GROUPS, HEAD_DIM=head_dim, HAS_MASK=mask_start < masked,
    )  # fmt: skip
    return pooled
