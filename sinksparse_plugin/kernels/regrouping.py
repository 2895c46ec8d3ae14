"""The sorting steps of `selection/reference.py`. Bound by latency."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sinksparse_plugin.kernels import constants
from sparseattn_core.jit import cdiv, with_fast_launch

_SQUARINGS, _BITS = tl.constexpr(constants.SQUARINGS), tl.constexpr(11)
_NEAREST = {"TOKENS": 256, "ANCHORS": 64, "num_warps": 4}


@triton.jit
def _members(features, order, places, count, WIDTH: tl.constexpr):
    tokens = tl.load(order + places, places < count, other=-1)
    return tl.load(features + tokens[:, None] * WIDTH + tl.arange(0, WIDTH), tokens[:, None] >= 0, other=0.0)


@triton.jit
def _principal_direction(
    features, order, count, num_members, LEN: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr
):
    """(WIDTH, 1). Sums go through the tensor cores too, which takes far fewer instructions than reducing does."""
    power, sums = tl.zeros([WIDTH, WIDTH], tl.float32), tl.zeros([16, WIDTH], tl.float32)
    for start in range(0, LEN, CHUNK):
        x = _members(features, order, start + tl.arange(0, CHUNK), count, WIDTH)
        power, sums = tl.dot(x.T, x, power), tl.dot(tl.full([16, CHUNK], 1, x.dtype), x, sums)
    power = tl.dot(sums.T, sums * (-1 / (16 * tl.maximum(num_members, 1))), power, input_precision="tf32x3")
    for squaring in tl.static_range(_SQUARINGS):
        if squaring % 2 == 0:  # From a largest entry of 1, float16 has the range for two squarings.
            power *= 1 / tl.maximum(tl.max(tl.max(tl.abs(power), 1), 0), 1e-30)
        power = tl.dot(power.to(tl.float16), power.to(tl.float16))
    # The column with the largest diagonal entry. Its number replaces the entry's lowest bits.
    row, column = tl.arange(0, WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
    largest = tl.max(tl.max(tl.where(row == column, power.to(tl.int32, bitcast=True) & -WIDTH | column, 0), 1), 0)
    return tl.sum(tl.where(column == largest % WIDTH, power, 0.0), 1, keep_dims=True) / WIDTH


@with_fast_launch
@triton.jit(do_not_specialize=["num_tokens", "length"])
def _halve_kernel(
    features, order, scratch, num_tokens, length, LEN: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr
):
    """A program splits one segment of one head at its median. That needs no sort: a bisection finds the median."""
    first, head, place = tl.program_id(0) * LEN, tl.program_id(1).to(tl.int64), tl.arange(0, LEN)
    features, order, count = features + head * num_tokens * WIDTH, order + head * length + first, length - first
    scratch += (head * tl.num_programs(0) + tl.program_id(0)) * LEN
    num_members = tl.sum((tl.load(order + place, place < count, other=-1) >= 0).to(tl.int32), 0)
    direction = _principal_direction(features, order, count, num_members, LEN, CHUNK, WIDTH)
    for start in range(0, LEN, CHUNK):
        x = _members(features, order, start + tl.arange(0, CHUNK), count, WIDTH)
        tl.store(scratch + start + tl.arange(0, CHUNK)[:, None], tl.dot(x, direction.to(x.dtype)))
    tl.debug_barrier()
    tokens, along = tl.load(order + place, place < count, other=-1), tl.load(scratch + place)
    lowest = tl.min(tl.where(tokens >= 0, along, 1e30), 0)
    highest = tl.max(tl.where(tokens >= 0, along, -1e30), 0)
    LAST: tl.constexpr = 2**_BITS - 1  # The bin of the positions that have no token.
    bins = (tl.where(tokens >= 0, along - lowest, 0.0) * ((LAST - 1) / tl.maximum(highest - lowest, 1e-30))).to(
        tl.int32
    )
    bins = tl.where(tokens >= 0, tl.minimum(tl.maximum(bins, 0), LAST - 1), LAST)

    median, num_lower = 0, 0
    for bit in tl.static_range(_BITS - 1, -1, -1):
        found = tl.sum((bins < median + 2**bit).to(tl.int32), 0)
        median, num_lower = (
            tl.where(found <= LEN // 2, median + 2**bit, median),
            tl.where(found <= LEN // 2, found, num_lower),
        )
    # The first tokens in the median's own bin fill the lower half up. One running sum counts both kinds.
    so_far, room = (
        tl.cumsum((bins < median).to(tl.int32) | (bins == median).to(tl.int32) << 16, 0),
        LEN // 2 - num_lower,
    )
    is_lower = (bins < median) | ((bins == median) & (so_far >> 16 <= room))
    lower_so_far = (so_far & 65535) + tl.minimum(so_far >> 16, room)
    tl.debug_barrier()
    tl.store(order + tl.where(is_lower, lower_so_far - 1, LEN // 2 + place - lower_so_far), tokens, place < count)


def halve(features: Tensor, order: Tensor, run_len: int, leaf_len: int) -> Tensor:
    """It sorts the contiguous `order` in place."""
    (num_heads, num_tokens, width), length = features.shape, order.shape[1]
    scratch = features.new_empty(num_heads, cdiv(length, run_len) * run_len, dtype=torch.float32)
    while run_len > leaf_len:
        num_warps = max(run_len // 512, 1)  # Few, since each repeats the work on the covariance.
        chunk = min(run_len, 128 * num_warps)
        _halve_kernel[cdiv(length, run_len), num_heads](
            features, order, scratch, num_tokens, length, run_len, chunk, width, num_warps=num_warps, num_stages=2
        )
        run_len //= 2
    return order


@with_fast_launch
@triton.jit(do_not_specialize=["num_tokens", "num_anchors"])
def _nearest_anchors_kernel(
    features, anchors, labels, anchors_stride, num_tokens, num_anchors,
    TOKENS: tl.constexpr, ANCHORS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1).to(tl.int64)
    coordinate = tl.arange(0, WIDTH)
    x = tl.load(features + (head * num_tokens + token[:, None]) * WIDTH + coordinate, token[:, None] < num_tokens)
    best = tl.full([TOKENS], float("-inf"), tl.float32)
    for start in range(0, num_anchors, ANCHORS):
        anchor = tl.minimum(start + tl.arange(0, ANCHORS), num_anchors - 1)
        a = tl.load(anchors + head * anchors_stride + anchor[:, None] * WIDTH + coordinate)
        nearness = tl.dot(x, a.T) - tl.sum(a.to(tl.float32) * a.to(tl.float32), 1)[None, :] / 2
        # The anchor's number replaces the lowest bits, so that a maximum is also an argmax.
        labelled = (nearness.to(tl.int32, bitcast=True) & -256 | anchor[None, :]).to(tl.float32, bitcast=True)
        best = tl.maximum(best, tl.max(labelled, 1))
    tl.store(labels + head * num_tokens + token, best.to(tl.int32, bitcast=True) & 255, token < num_tokens)


def nearest_anchors(features: Tensor, anchors: Tensor) -> Tensor:
    num_heads, num_tokens, width = features.shape
    labels = features.new_empty(num_heads, num_tokens, dtype=torch.uint8)
    _nearest_anchors_kernel[cdiv(num_tokens, _NEAREST["TOKENS"]), num_heads](
        features, anchors, labels, anchors.stride(0), num_tokens, anchors.shape[1], WIDTH=width, **_NEAREST
    )
    return labels
