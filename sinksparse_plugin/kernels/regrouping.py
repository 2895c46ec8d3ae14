"""The sorting steps of `selection/regrouping.py`. Bound by latency."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sinksparse_plugin.kernels import constants
from sparseattn_core.jit import with_fp_fusion

_SQUARINGS, _CHUNK = tl.constexpr(constants.SQUARINGS), tl.constexpr(64)
_LAST = tl.constexpr(0x7FFFFFFF)
_TOKENS, _ANCHORS, _MANY_RUNS = 128, 32, 256


@triton.jit
def _chunk(features, order, start, count, WIDTH: tl.constexpr):
    place = start + tl.arange(0, _CHUNK)
    tokens = tl.load(order + place, place < count, other=-1)
    return (
        place,
        tokens,
        tl.load(features + tokens[:, None] * WIDTH + tl.arange(0, WIDTH), tokens[:, None] >= 0, other=0.0),
    )


@triton.jit
def _sort_segment(features, order, sort_keys, count, length, segment_len, WIDTH: tl.constexpr):
    """Sort the first `count` positions of `order` along their principal direction."""
    power, sums = tl.zeros([WIDTH, WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
    num_members = 0
    for start in tl.range(0, count, _CHUNK, num_stages=1):
        _, tokens, x = _chunk(features, order, start, count, WIDTH)
        power, sums = tl.dot(x.T, x, power), sums + tl.sum(x.to(tl.float32), 0)
        num_members += tl.sum((tokens >= 0).to(tl.int32))
    mean, index = sums / tl.maximum(num_members, 1), tl.arange(0, WIDTH)
    power -= sums[:, None] * mean[None, :]
    for _squaring in range(_SQUARINGS):
        power /= tl.maximum(tl.max(tl.abs(power)), 1e-30)
        power = tl.dot(power, power)
    diagonal = tl.sum(tl.where(index[:, None] == index[None, :], power, 0.0), 0)
    direction = tl.sum(tl.where(index[:, None] == tl.argmax(diagonal, 0), power, 0.0), 0)

    # Integers in the order of the floats. The place in their low bits makes them distinct, so a rank is a count.
    for start in tl.range(0, count, _CHUNK, num_stages=1):
        place, tokens, x = _chunk(features, order, start, count, WIDTH)
        bits = tl.sum((x.to(tl.float32) - mean) * direction, 1).to(tl.int32, bitcast=True)
        keys = tl.where(tokens >= 0, tl.minimum(bits ^ (bits >> 31 & _LAST), 0x7F800000), _LAST) & -segment_len | place
        tl.store(sort_keys + place, keys, place < count)
        tl.store(sort_keys + length + place, tokens, place < count)
    tl.debug_barrier()
    for start in tl.range(0, count, _CHUNK, num_stages=1):
        place = start + tl.arange(0, _CHUNK)
        keys, lower = tl.load(sort_keys + place, place < count), tl.zeros([_CHUNK, 32], tl.int32)
        for other_start in tl.range(0, count, 32, num_stages=1):
            other = other_start + tl.arange(0, 32)[None, :]
            lower += (tl.load(sort_keys + other, other < count, other=_LAST) < keys[:, None]).to(tl.int32)
        tl.store(order + tl.sum(lower, 1), tl.load(sort_keys + length + place, place < count), place < count)
    tl.debug_barrier()


@with_fp_fusion
@triton.jit(do_not_specialize=["num_tokens", "length", "run_len", "levels"])
def _halve_kernel(features, order, scratch, num_tokens, length, run_len, levels, WIDTH: tl.constexpr):
    """A program takes one run of one head down so many levels."""
    run, head = tl.program_id(0) * run_len, tl.program_id(1).to(tl.int64)
    features, order, scratch = features + head * num_tokens * WIDTH, order + head * length, scratch + head * 2 * length
    for level in range(levels):
        segment_len = run_len >> level
        for first in range(run, tl.minimum(run + run_len, length), segment_len):
            count = tl.minimum(segment_len, length - first)
            _sort_segment(features, order + first, scratch + first, count, length, segment_len, WIDTH)


def halve_triton(features: Tensor, order: Tensor, run_len: int, leaf_len: int) -> Tensor:
    """It sorts `order` in place. While runs are too few to fill the GPU, each launch goes down only two levels."""
    (num_heads, num_tokens, width), length = features.shape, order.shape[1]
    scratch = order.new_empty(num_heads, 2, length)
    while levels := (run_len // leaf_len).bit_length() - 1:
        runs = triton.cdiv(length, run_len)
        levels = levels if runs * num_heads >= _MANY_RUNS else min(levels, 2)
        _halve_kernel[runs, num_heads](
            features, order, scratch, num_tokens, length, run_len, levels, WIDTH=width, num_warps=2
        )
        run_len >>= levels
    return order


@with_fp_fusion
@triton.jit(do_not_specialize=["num_tokens", "num_anchors"])
def _nearest_anchors_kernel(
    features, anchors, labels, num_tokens, num_anchors, TOKENS: tl.constexpr, ANCHORS: tl.constexpr, WIDTH: tl.constexpr
):
    token, head = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1).to(tl.int64)
    x = tl.load(
        features + (head * num_tokens + token[:, None]) * WIDTH + tl.arange(0, WIDTH), token[:, None] < num_tokens
    )
    best, label = tl.full([TOKENS, ANCHORS], float("-inf"), tl.float32), tl.zeros([TOKENS, ANCHORS], tl.int32)
    for start in range(0, num_anchors, ANCHORS):
        anchor = tl.minimum(start + tl.arange(0, ANCHORS), num_anchors - 1)
        a = tl.load(anchors + (head * num_anchors + anchor[:, None]) * WIDTH + tl.arange(0, WIDTH))
        nearness = tl.dot(x, a.T) - tl.sum(a.to(tl.float32) * a.to(tl.float32), 1)[None, :] / 2
        best, label = tl.maximum(best, nearness), tl.where(nearness > best, anchor[None, :], label)
    label = tl.min(tl.where(best == tl.max(best, 1, keep_dims=True), label, num_anchors - 1), 1)
    tl.store(labels + head * num_tokens + token, label, token < num_tokens)


def nearest_anchors_triton(features: Tensor, anchors: Tensor) -> Tensor:
    num_heads, num_tokens, width = features.shape
    labels = features.new_empty(num_heads, num_tokens, dtype=torch.int16)
    _nearest_anchors_kernel[triton.cdiv(num_tokens, _TOKENS), num_heads](
        features, anchors, labels, num_tokens, anchors.shape[1], TOKENS=_TOKENS, ANCHORS=_ANCHORS, WIDTH=width
    )
    return labels
