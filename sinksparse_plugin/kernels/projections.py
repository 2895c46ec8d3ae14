"""All that lies between a layer's projections and its attention: the norms, RoPE, the order and the pooling.

Bound by memory: it reads and writes each tensor once. A program takes one group's tokens of the queries, the keys or
the values, head by head, so that it loads their angles once. A norm over all heads reads them twice, from the cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparseattn_core.block_sparse.kernels.pooling import Pooled, count_groups
from sparseattn_core.jit import cdiv, with_fast_launch

POOLED_SIZES = (16, 32, 64)  # A group of another size is no good tile, and is left to the pooling kernel.
_LAUNCH = {"num_warps": 4}


@triton.jit
def _prepare(
    x, strides, weight, cos, sin, angle_strides, order, out, pooled, num_heads, seq_len, masked, groups, eps,
    HEAD_DIM: tl.constexpr, TILE: tl.constexpr, ALL_HEADS: tl.constexpr,
):  # fmt: skip
    group, batch, coordinate = tl.program_id(0), tl.program_id(2).to(tl.int64), tl.arange(0, HEAD_DIM)
    position = group * TILE + tl.arange(0, TILE)[:, None]
    source = tl.minimum(position, seq_len - 1).to(tl.int64)
    if order is not None:
        source = tl.load(order + source).to(tl.int64)
    x += batch * strides[0] + source * strides[1] + coordinate[None, :]
    if cos is not None:
        angles = batch * angle_strides[0] + source * angle_strides[1] + tl.arange(0, HEAD_DIM // 2) * angle_strides[2]
        cosines, sines = tl.load(cos + angles).to(tl.float32), tl.load(sin + angles).to(tl.float32)
    if weight is not None and ALL_HEADS:
        squares = tl.zeros([TILE, HEAD_DIM], tl.float32)
        for head in tl.range(num_heads, loop_unroll_factor=4):
            vectors = tl.load(x + head * HEAD_DIM).to(tl.float32)
            squares += vectors * vectors
        gain = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / (num_heads * HEAD_DIM) + eps)
    elif weight is not None:
        gain = tl.load(weight + coordinate[None, :])

    following = tl.load(x)  # Triton's own pipelining takes a layout that makes the sums far dearer.
    for head in tl.range(num_heads, num_stages=1):
        ahead = (head + 1) * HEAD_DIM
        vectors, following = (
            following.to(tl.float32),
            tl.load(x + ahead, ahead + coordinate[None, :] < num_heads * HEAD_DIM),
        )
        if weight is not None:
            if ALL_HEADS:
                vectors *= gain * tl.load(weight + head * HEAD_DIM + coordinate[None, :])
            else:
                vectors *= tl.rsqrt(tl.sum(vectors * vectors, 1, keep_dims=True) / HEAD_DIM + eps) * gain
        if cos is not None:
            real, imaginary = vectors.reshape(TILE, HEAD_DIM // 2, 2).split()
            rotated = tl.join(real * cosines - imaginary * sines, real * sines + imaginary * cosines)
            vectors = rotated.reshape(TILE, HEAD_DIM)
        places = ((batch * num_heads + head) * seq_len + position) * HEAD_DIM + coordinate[None, :]
        tl.store(out + places, vectors, position < seq_len)
        if pooled is not None:
            count = tl.minimum(tl.maximum(masked - group * TILE, 1), TILE)
            mean = tl.sum(tl.where(position < masked, vectors, 0.0), 0) / count
            in_head = group * HEAD_DIM + coordinate
            tl.store(
                pooled + (batch * num_heads + head) * groups * HEAD_DIM + in_head, mean, in_head < groups * HEAD_DIM
            )


@with_fast_launch
@triton.jit(do_not_specialize=["seq_len", "masked"])
def _projections_kernel(
    q, k, v, q_strides, k_strides, v_strides, q_weight, k_weight, cos, sin, angle_strides, order,
    out_q, out_k, out_v, mean_q, pooled_k, pooled_v, log2_counts, num_heads, seq_len, masked, groups, eps,
    HEAD_DIM: tl.constexpr, TILE: tl.constexpr, ALL_HEADS: tl.constexpr,
):  # fmt: skip
    if tl.program_id(1) == 0:
        _prepare(
            k, k_strides, k_weight, cos, sin, angle_strides, order, out_k, pooled_k, num_heads, seq_len, masked,
            groups, eps,
            HEAD_DIM, TILE, ALL_HEADS,
        )  # fmt: skip
    elif tl.program_id(1) == 1:
        _prepare(
            q, q_strides, q_weight, cos, sin, angle_strides, order, out_q, mean_q, num_heads, seq_len, masked, groups,
            eps,
            HEAD_DIM, TILE, ALL_HEADS,
        )  # fmt: skip
    else:
        _prepare(
            v, v_strides, None, None, None, angle_strides, order, out_v, pooled_v, num_heads, seq_len, masked, groups,
            eps,
            HEAD_DIM, TILE, ALL_HEADS,
        )  # fmt: skip
        if log2_counts is not None:
            count = tl.minimum(masked - tl.program_id(0) * TILE, TILE).to(tl.float32)
            log2 = tl.where(count > 0, tl.log2(tl.maximum(count, 1.0)), float("-inf"))
            tl.store(log2_counts + tl.program_id(2) * groups + tl.program_id(0), log2, tl.program_id(0) < groups)


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    order: Tensor | None,
    masked: int,
    group_size: int | None,
    pools_queries: bool,
) -> tuple[Tensor, Tensor, Tensor, Pooled | None, Tensor | None]:
    """Queries, keys and values (batch, heads, tokens, head dim), and the first `masked` tokens' groups if asked:
    the pooled keys and values, and the mean queries.

    The first eight arguments are the fields of `Projections`.
    """
    batch, seq_len, num_heads, head_dim = v.shape
    q, k, v = (x if x.stride()[2:] == (head_dim, 1) else x.contiguous() for x in (q, k, v))
    if cos is not None and sin is not None:
        cos, sin = cos.expand(batch, -1, -1), sin.expand(batch, -1, -1)
        if cos.stride() != sin.stride():
            cos, sin = cos.contiguous(), sin.contiguous()
    out_q, out_k, out_v = (v.new_empty(batch, num_heads, seq_len, head_dim) for _ in range(3))
    tile, groups = group_size or 32, count_groups(masked, group_size) if group_size else 0
    pooled = Pooled.empty(out_k, groups) if groups else None
    mean_q = torch.empty_like(pooled.keys) if pooled and pools_queries else None
    spans_heads = q_weight is not None and len(q_weight) > head_dim
    with torch.cuda.device_of(v):
        _projections_kernel[max(cdiv(seq_len, tile), groups), 3, batch](
            q, k, v, q.stride()[:2], k.stride()[:2], v.stride()[:2], q_weight, k_weight,
            cos, sin, None if cos is None else cos.stride(), order, out_q, out_k, out_v, mean_q, *pooled or (None,) * 3,
            num_heads, seq_len, masked, groups, eps,
            HEAD_DIM=head_dim, TILE=tile, ALL_HEADS=spans_heads, **_LAUNCH,
        )  # fmt: skip
    return out_q, out_k, out_v, pooled, mean_q
