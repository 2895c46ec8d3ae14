"""The kernels of `selection/features.py`. Side 0 is the queries, and side 1 the keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sinksparse_plugin.kernels import constants
from sparseattn_core.jit import cdiv, with_fast_launch

_FEATURES, _SAMPLES = tl.constexpr(constants.FEATURES), tl.constexpr(constants.SAMPLE_TOKENS)
_ROUNDS, _DAMPING = tl.constexpr(constants.SUBSPACE_ROUNDS), tl.constexpr(constants.DAMPING)
_SAMPLE_TILE, _TOKEN_TILE = tl.constexpr(128), tl.constexpr(128)


@triton.jit
def _of_side(q, k, strides, side, head):
    """A head's first token, and the stride between its tokens."""
    x = tl.where(side == 0, q + head * strides[0], k + head * strides[2])
    return tl.multiple_of(x, 16), tl.multiple_of(tl.where(side == 0, strides[1], strides[3]), 8)


@triton.jit
def _sampled(x, stride, samples, start, HEAD_DIM: tl.constexpr):
    tokens = tl.load(samples + start + tl.arange(0, _SAMPLE_TILE))
    return tl.load(x + tokens[:, None] * stride + tl.arange(0, HEAD_DIM)).to(tl.float32)


@triton.jit
def _moments(x, stride, samples, HEAD_DIM: tl.constexpr):
    """The mean, and the coordinates' mean square."""
    sums, squares = tl.zeros([_SAMPLE_TILE, HEAD_DIM], tl.float32), tl.zeros([_SAMPLE_TILE], tl.float32)
    for start in tl.static_range(0, _SAMPLES, _SAMPLE_TILE):
        tile = _sampled(x, stride, samples, start, HEAD_DIM)
        sums, squares = sums + tile, squares + tl.sum(tile * tile, 1)
    return tl.sum(sums, 0) / _SAMPLES, tl.sum(squares, 0) / (_SAMPLES * HEAD_DIM)


@triton.jit
def _orthonormaliser(gram):
    """T, such that Z·T is orthonormal if `gram` is Zᵀ·Z: the inverse of its Cholesky factor, by elimination."""
    row, column = tl.arange(0, _FEATURES)[:, None], tl.arange(0, _FEATURES)[None, :]
    gram, result = tl.where(row == column, gram * (1 + _DAMPING) + 1e-20, gram), (row == column).to(tl.float32)
    for n in range(_FEATURES):
        pivot_row = tl.sum(tl.where(row == n, gram, 0.0), 0, keep_dims=True)
        pivot = tl.maximum(tl.sum(tl.where(column == n, pivot_row, 0.0), 1, keep_dims=True), 1e-20)
        factors = tl.where(column > n, pivot_row / pivot, 0.0)
        gram -= tl.sum(tl.where(column == n, gram, 0.0), 1, keep_dims=True) * factors
        done = tl.sum(tl.where(column == n, result, 0.0), 1, keep_dims=True)
        result = tl.where(column == n, done * tl.rsqrt(pivot), result - done * factors)
    return result


@with_fast_launch
@triton.jit
def _projections_of_sample_kernel(
    q, k, strides, samples, samples_stride, projections, offsets, units, HEAD_DIM: tl.constexpr
):
    """Bound by latency. A program takes one side of one head."""
    head, side = tl.program_id(0).to(tl.int64), tl.program_id(1)
    x, x_stride = _of_side(q, k, strides, side, head)
    y, y_stride = _of_side(q, k, strides, 1 - side, head)
    x_samples, y_samples = samples + side * samples_stride, samples + (1 - side) * samples_stride
    mean, x_square = _moments(x, x_stride, x_samples, HEAD_DIM)
    y_mean, y_square = _moments(y, y_stride, y_samples, HEAD_DIM)
    y_mean, mean_square = tl.where(side == 0, y_mean, 0.0), tl.sum(mean * mean) / HEAD_DIM
    size = tl.maximum(x_square - mean_square, 0.0) + 1e-4 * mean_square + 1e-6
    y_size = tl.maximum(y_square - tl.sum(y_mean * y_mean) / HEAD_DIM, 0.0) + 1e-6

    coordinate, feature = tl.arange(0, HEAD_DIM)[:, None], tl.arange(0, _FEATURES)[None, :]
    projection = (coordinate == feature * (HEAD_DIM // _FEATURES)).to(tl.float32)
    # The products are in float16. Each factor is scaled to a size of about 1, and each sum is a mean.
    for _ in tl.range(_ROUNDS, num_stages=1):
        directions, narrow = tl.zeros([HEAD_DIM, _FEATURES], tl.float32), projection.to(tl.float16)
        for start in tl.range(0, _SAMPLES, _SAMPLE_TILE, num_stages=2):
            tile = ((_sampled(x, x_stride, x_samples, start, HEAD_DIM) - mean) * tl.rsqrt(size)).to(tl.float16)
            directions = tl.dot(tile.T, tl.dot(tile, narrow).to(tl.float16), directions)
        narrow = (directions / tl.maximum(tl.max(tl.abs(directions)), 1e-30)).to(tl.float16)
        gram, projection = tl.zeros([_FEATURES, _FEATURES], tl.float32), tl.zeros([HEAD_DIM, _FEATURES], tl.float32)
        for start in tl.range(0, _SAMPLES, _SAMPLE_TILE, num_stages=2):
            others = ((_sampled(y, y_stride, y_samples, start, HEAD_DIM) - y_mean) * tl.rsqrt(y_size)).to(tl.float16)
            components = tl.dot(others, narrow).to(tl.float16)
            gram, projection = tl.dot(components.T, components, gram), tl.dot(others.T, components, projection)
        projection = tl.dot(projection / _SAMPLES, _orthonormaliser(gram / _SAMPLES), input_precision="tf32x3")

    place = side * tl.num_programs(0) + head
    rounded = (projection * tl.rsqrt(size)).to(projections.dtype.element_ty)
    tl.store(projections + (place * HEAD_DIM + coordinate) * _FEATURES + feature, rounded)
    tl.store(offsets + place * _FEATURES + feature, tl.sum(mean[:, None] * rounded.to(tl.float32), 0, keep_dims=True))
    tl.store(units + place, size * y_size)


@with_fast_launch
@triton.jit(do_not_specialize=["num_queries", "num_keys"])
def _features_kernel(q, k, strides, projections, offsets, features, num_queries, num_keys, HEAD_DIM: tl.constexpr):
    """Bound by memory. A program takes one tile of one side of one head."""
    head, side = tl.program_id(1).to(tl.int64), tl.program_id(2)
    token = tl.program_id(0).to(tl.int64) * _TOKEN_TILE + tl.arange(0, _TOKEN_TILE)[:, None]
    coordinate, feature, place = tl.arange(0, HEAD_DIM), tl.arange(0, _FEATURES), side * tl.num_programs(1) + head
    x, stride = _of_side(q, k, strides, side, head)
    tile = tl.load(x + token * stride + coordinate, token < tl.where(side == 0, num_queries, num_keys), other=0.0)
    projection = tl.load(projections + (place * HEAD_DIM + coordinate[:, None]) * _FEATURES + feature)
    result, length = (
        tl.dot(tile, projection) - tl.load(offsets + place * _FEATURES + feature),
        max(num_queries, num_keys),
    )
    tl.store(features + (place * length + token) * _FEATURES + feature, result, token < length)


def token_features(q: Tensor, k: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
    """`q` and `k` must be aligned."""
    (num_heads, num_queries, head_dim), length = q.shape, max(q.shape[1], k.shape[1])
    projections, features = (q.new_empty(2, num_heads, n, _FEATURES.value) for n in (head_dim, length))
    offsets, units = (q.new_empty(2, num_heads, *shape, dtype=torch.float32) for shape in ([_FEATURES.value], []))
    strides = *q.stride()[:2], *k.stride()[:2]
    _projections_of_sample_kernel[num_heads, 2](
        q, k, strides, samples, samples.stride(0), projections, offsets, units, HEAD_DIM=head_dim, num_warps=8
    )
    _features_kernel[cdiv(length, _TOKEN_TILE.value), num_heads, 2](
        q, k, strides, projections, offsets, features, num_queries, k.shape[1], HEAD_DIM=head_dim
    )
    return features, units
