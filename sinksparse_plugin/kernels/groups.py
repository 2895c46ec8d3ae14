"""Putting tokens in order, and pooling their groups. Bound by memory. A program takes one group of one head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparseattn_core.block_sparse.kernels.pooling import count_groups
from sparseattn_core.jit import cdiv, with_fast_launch


@with_fast_launch
@triton.jit(do_not_specialize=["length", "masked", "order_stride"])
def _gather_kernel(
    x, order, in_order, means, variances, log2_counts, head_stride, token_stride, order_stride, length, masked,
    num_groups,
    GROUP: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    group, head, coordinate = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    position = group * GROUP + tl.arange(0, GROUP)[:, None]
    token = tl.load(order + head * order_stride + position, position < length, other=-1).to(tl.int64)
    vectors = tl.load(x + head * head_stride + token * token_stride + coordinate, token >= 0, other=0.0)
    if in_order is not None:
        tl.store(in_order + (head * length + position) * WIDTH + coordinate, vectors, position < length)
    if group < num_groups:
        is_member = (token >= 0) & (position < masked)
        count, members = tl.sum(is_member.to(tl.float32)), tl.where(is_member, vectors.to(tl.float32), 0.0)
        mean = tl.sum(members, 0) / tl.maximum(count, 1.0)
        gaps = tl.where(is_member, members - mean, 0.0)
        tl.store(means + (head * num_groups + group) * WIDTH + coordinate, mean)
        tl.store(variances + head * num_groups + group, tl.sum(gaps * gaps) / tl.maximum(count, 1.0))
        if head == 0:
            tl.store(log2_counts + group, tl.where(count > 0, tl.log2(tl.maximum(count, 1.0)), float("-inf")))


def gather_groups(
    x: Tensor, order: Tensor, masked: int, group_size: int, copies: bool = True
) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    (num_heads, length), width, num_groups = order.shape, x.shape[2], count_groups(masked, group_size)
    results = (
        x.new_empty(1, num_heads, length, width) if copies else None,
        x.new_empty(1, num_heads, num_groups, width),
        x.new_empty(num_heads, num_groups, dtype=torch.float32),
        x.new_empty(1, num_groups, dtype=torch.float32),
    )
    _gather_kernel[max(cdiv(length, group_size), num_groups), num_heads](
        x, order, *results, *x.stride()[:2], order.stride(0), length, masked, num_groups,
        GROUP=group_size, WIDTH=width, num_warps=2 if copies else 1,
    )  # fmt: skip
    return results
