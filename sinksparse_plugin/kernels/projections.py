"""All that lies between a layer's projections and its attention: the norms, RoPE, the order and the pooling.

Bound by memory: it reads and writes each tensor once. A program takes one group's tokens head by head, so that it
loads their angles once. A norm over all heads reads them twice, from the cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparseattn_core.block_sparse.kernels.operands import Groups, Operands, in_memory_of
from sparseattn_core.block_sparse.kernels.pooling import count_groups, empty_groups
from sparseattn_core.jit import cdiv, with_fast_launch

POOLED_SIZES = (16, 32, 64)  # A group of another size is no good tile, and is left to the pooling kernel.
_LAUNCH = {"num_warps": 4}


@with_fast_launch
@triton.jit(do_not_specialize=["seq_len", "masked"])
def _projection_kernel(
    x, strides, weight, cos, sin, angle_strides, order, out, out_strides, pooled, log2_counts, num_heads, seq_len,
    masked, groups, eps, HEAD_DIM: tl.constexpr, TILE: tl.constexpr, ALL_HEADS: tl.constexpr,
):  # fmt: skip
    group, batch, coordinate = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    position = group * TILE + tl.arange(0, TILE)[:, None]
    source = tl.minimum(position, seq_len - 1).to(tl.int64)
    if order is not None:
        source = tl.load(order + source).to(tl.int64)
    x += batch * strides[0] + source * strides[1] + coordinate[None, :]
    out += batch * out_strides[0] + position.to(tl.int64) * out_strides[2] + coordinate[None, :]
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
        tl.store(out + tl.cast(head, tl.int64) * out_strides[1], vectors, position < seq_len)
        if pooled is not None:
            count = tl.minimum(tl.maximum(masked - group * TILE, 1), TILE)
            mean = tl.sum(tl.where(position < masked, vectors, 0.0), 0) / count
            in_head = group * HEAD_DIM + coordinate
            tl.store(
                pooled + (batch * num_heads + head) * groups * HEAD_DIM + in_head, mean, in_head < groups * HEAD_DIM
            )
    if log2_counts is not None:
        members = tl.minimum(masked - group * TILE, TILE).to(tl.float32)
        log2 = tl.where(members > 0, tl.log2(tl.maximum(members, 1.0)), float("-inf"))
        tl.store(log2_counts + batch * groups + group, log2, group < groups)


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    is_disposable: bool,
    order: Tensor | None,
    masked: int,
    group_size: int | None,
    pools_queries: bool,
) -> tuple[Operands, Groups | None]:
    """Queries, keys and values (batch, heads, tokens, head dim), and the first `masked` tokens' groups if asked:
    the pooled keys and values, and the mean queries.

    The first nine arguments are the fields of `Projections`. With no order and no groups, the values stay where they
    are, and so do disposable queries and keys. Otherwise all three are contiguous, and none is in the memory of `v`.
    """
    batch, seq_len, num_heads, head_dim = v.shape
    q, k, v = (x if x.stride()[2:] == (head_dim, 1) else x.contiguous() for x in (q, k, v))
    if cos is not None and sin is not None:
        cos, sin = cos.expand(batch, -1, -1), sin.expand(batch, -1, -1)
        if cos.stride() != sin.stride():
            cos, sin = cos.contiguous(), sin.contiguous()
    shape, in_place = (batch, num_heads, seq_len, head_dim), order is None and not group_size
    if in_place:
        outputs = [(x if is_disposable else v.new_empty(x.shape)).transpose(1, 2) for x in (q, k)]
        outputs.append(v.transpose(1, 2))
    else:  # Each goes where the one before came from.
        outputs = [
            v.new_empty(shape),
            *(in_memory_of(x, shape) if is_disposable else v.new_empty(shape) for x in (q, k)),
        ]
    tile, groups = group_size or 32, count_groups(masked, group_size) if group_size else 0
    pooled = empty_groups(outputs[1], groups, pools_queries) if groups else None
    means, log2_counts = pooled or ((None,) * 3, None)
    work = [
        (q, q_weight, cos, sin, means[0] if pools_queries else None, None),
        (k, k_weight, cos, sin, means[1], None),
        (v, None, None, None, means[2], log2_counts),
    ]
    with torch.cuda.device_of(v):
        for (x, weight, x_cos, x_sin, *results), out in zip(work[: 3 - in_place], outputs, strict=False):
            _projection_kernel[max(cdiv(seq_len, tile), groups), batch](
                x, x.stride()[:2], weight, x_cos, x_sin, None if x_cos is None else x_cos.stride(), order, out,
                out.stride()[:3], *results, num_heads, seq_len, masked, groups, eps,
                HEAD_DIM=head_dim, TILE=tile, ALL_HEADS=weight is not None and len(weight) > head_dim, **_LAUNCH,
            )  # fmt: skip
    return Operands(*outputs), pooled
