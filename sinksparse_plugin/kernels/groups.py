"""Putting tokens in order, pooling their groups, and rounding them if asked.

Bound by memory. A program takes one group of one head, or if it rounds values, the tile that shares a scale.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparseattn_core.block_sparse.kernels.constants import KEY_TILE
from sparseattn_core.block_sparse.kernels.operands import Groups, Operands, in_memory_of
from sparseattn_core.block_sparse.kernels.pooling import count_groups, empty_groups
from sparseattn_core.block_sparse.kernels.quantisation import (
    dtype_beside_int8,
    empty_fp8_values,
    find_centres,
    in_int8,
    quantise_groups,
    store_in_fp8,
)
from sparseattn_core.block_sparse.kernels.tiles import has_fp8
from sparseattn_core.jit import cdiv, with_fast_launch


@with_fast_launch
@triton.jit(do_not_specialize=["length", "masked", "order_stride"])
def _gather_kernel(
    x, order, in_order, means, variances, log2_counts, tile_scales, centres, head_stride, token_stride, order_stride,
    length, masked, num_groups, GROUP: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    first, head, coordinate = tl.program_id(0) * TILE, tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    position = first + tl.arange(0, TILE)[:, None]
    token = tl.load(order + head * order_stride + position, position < length, other=-1).to(tl.int64)
    vectors = tl.load(x + head * head_stride + token * token_stride + coordinate, token >= 0, other=0.0)
    if tile_scales is not None:
        if first < length:
            store_in_fp8(vectors, token >= 0, centres, in_order, tile_scales, head, length)
    elif in_order is not None:
        tl.store(in_order + (head * length + position) * WIDTH + coordinate, vectors, position < length)
    if first < num_groups * GROUP:
        GROUPS: tl.constexpr = TILE // GROUP
        group = first // GROUP + tl.arange(0, GROUPS)[:, None, None]
        is_member = ((token >= 0) & (position < masked)).reshape(GROUPS, GROUP, 1)
        count = tl.sum(is_member.to(tl.float32), 1, keep_dims=True)
        members = tl.where(is_member, vectors.reshape(GROUPS, GROUP, WIDTH), 0).to(tl.float32)
        mean = tl.sum(members, 1, keep_dims=True) * (1 / tl.maximum(count, 1.0))
        tl.store(means + (head * num_groups + group) * WIDTH + coordinate, mean)
        if variances is not None:
            gaps = tl.where(is_member, members - mean, 0.0)
            squares = tl.sum(tl.sum(gaps * gaps, 2, keep_dims=True), 1, keep_dims=True)
            tl.store(variances + head * num_groups + group, squares / tl.maximum(count, 1.0))
        if log2_counts is not None:  # noqa: SIM102 (only the outer test is made when compiling)
            if head == 0:
                tl.store(log2_counts + group, tl.where(count > 0, tl.log2(tl.maximum(count, 1.0)), float("-inf")))


def _gather(
    x: Tensor,
    order: Tensor,
    masked: int,
    group_size: int,
    results: tuple[Tensor | None, Tensor, Tensor | None, Tensor | None],
    fp8_rounding: tuple[Tensor | None, ...] | None = None,
) -> None:
    (num_heads, length), (num_groups, width) = order.shape, results[1].shape[2:]
    tile, num_warps = (KEY_TILE, 4) if fp8_rounding else (group_size, 1 + (results[0] is not None))
    _gather_kernel[cdiv(max(length, num_groups * group_size), tile), num_heads](
        x, order, *results, *fp8_rounding or (None, None), *x.stride()[:2], order.stride(0), length, masked, num_groups,
        GROUP=group_size, TILE=tile, WIDTH=width, num_warps=num_warps,
    )  # fmt: skip


def pool_groups(x: Tensor, order: Tensor, masked: int, group_size: int) -> tuple[Tensor, Tensor]:
    shape = len(order), count_groups(masked, group_size)
    means, variances = x.new_empty(1, *shape, x.shape[2]), x.new_empty(shape, dtype=torch.float32)
    _gather(x, order, masked, group_size, (None, means, variances, None))
    return means[0], variances


def gather_tokens(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_order: Tensor,
    k_order: Tensor,
    masked: int,
    group_size: int,
    rounds_keys: bool,
    rounds_values: bool,
    overwrites: bool = False,
) -> tuple[Operands, Groups, Tensor]:
    shape, is_fp8 = (1, *q_order.shape, q.shape[2]), rounds_values and has_fp8(v.device)
    groups = empty_groups(v[None], count_groups(masked, group_size), has_queries=True)
    means, variances = groups.means, groups.log2_counts.new_empty(groups.means.v.shape[1:3])

    def room(spent: Tensor) -> Tensor:
        return in_memory_of(spent, shape) if overwrites else v.new_empty(shape)

    if rounds_keys:
        centres = find_centres(k[None], v[None], order=k_order)
        gathering = q_order, k_order, means, masked, group_size
        tokens = in_int8(Operands(q[None], k[None], v[None]), centres, gathering=gathering)
        tokens = tokens._replace(v=empty_fp8_values(tokens.k) if is_fp8 else room(k).view(dtype_beside_int8(v)))
    else:
        tokens = Operands(v.new_empty(shape), room(q), room(k))
        _gather(q, q_order, masked, group_size, (tokens.q, means.q, None, None))
        _gather(k, k_order, masked, group_size, (tokens.k, means.k, None, None))
    results = tokens.v, means.v, variances, groups.log2_counts
    _gather(v, k_order, masked, group_size, results, (tokens.tile_scales, centres) if is_fp8 else None)
    return tokens, quantise_groups(groups, centres, is_fp8) if rounds_keys else groups, variances
