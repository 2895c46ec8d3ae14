"""The sorting steps of `selection/reference.py`. Bound by latency."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sinksparse_plugin.kernels import constants
from sparseattn_core.jit import with_fp_fusion

_SQUARINGS, _BITS = tl.constexpr(constants.SQUARINGS), tl.constexpr(11)
_TOKENS_PER_WARP, _MAX_CHUNK = 128, 256
_NEAREST = {"TOKENS": 128, "ANCHORS": 64, "num_warps": 4}


@triton.jit
def _members(features, order, places, count, WIDTH: tl.constexpr):
    tokens = tl.load(order + places, places < count, other=-1)
    return tokens, tl.load(features + tokens[:, None] * WIDTH + tl.arange(0, WIDTH), tokens[:, None] >= 0, other=0.0)


@triton.jit
def _principal_direction(features, order, count, LEN: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr):
    power, sums, num_members = tl.zeros([WIDTH, WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32), 0
    for start in tl.static_range(0, LEN, CHUNK):
        tokens, x = _members(features, order, start + tl.arange(0, CHUNK), count, WIDTH)
        power, sums = tl.dot(x.T, x, power), sums + tl.sum(x.to(tl.float32), 0)
        num_members += tl.sum((tokens >= 0).to(tl.int32))
    power -= sums[:, None] * (sums / tl.maximum(num_members, 1))[None, :]
    power *= 1 / tl.maximum(tl.max(tl.abs(power)), 1e-30)  # From here, four squarings stay within float32's range.
    for _ in tl.static_range(_SQUARINGS):
        power = tl.dot(power, power)
    index = tl.arange(0, WIDTH)
    diagonal = tl.sum(tl.where(index[:, None] == index[None, :], power, 0.0), 1)
    return tl.sum(tl.where(index[None, :] == tl.argmax(diagonal, 0), power, 0.0), 1) / tl.maximum(tl.max(diagonal), 1.0)


@with_fp_fusion
@triton.jit(do_not_specialize=["num_tokens", "length"])
def _halve_kernel(features, order, num_tokens, length, LEN: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr):
    """A program splits one segment of one head at its median. That needs no sort: a bisection finds the median."""
    first, head, place = tl.program_id(0) * LEN, tl.program_id(1).to(tl.int64), tl.arange(0, LEN)
    features, order, count = features + head * num_tokens * WIDTH, order + head * length + first, length - first
    direction = _principal_direction(features, order, count, LEN, CHUNK, WIDTH)
    tokens, x = _members(features, order, place, count, WIDTH)
    along = tl.sum(x.to(tl.float32) * direction[None, :], 1)
    lowest, highest = tl.min(tl.where(tokens >= 0, along, 1e30)), tl.max(tl.where(tokens >= 0, along, -1e30))
    LAST: tl.constexpr = 2**_BITS - 1  # The bin of the positions that have no token.
    bins = ((along - lowest) * ((LAST - 1) / tl.maximum(highest - lowest, 1e-30))).to(tl.int32)
    bins = tl.where(tokens >= 0, tl.minimum(tl.maximum(bins, 0), LAST - 1), LAST)

    median, num_lower = 0, 0
    for bit in tl.static_range(_BITS - 1, -1, -1):
        found = tl.sum((bins < median + 2**bit).to(tl.int32))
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
    while run_len > leaf_len:
        _halve_kernel[triton.cdiv(length, run_len), num_heads](
            features, order, num_tokens, length, run_len, min(run_len, _MAX_CHUNK), width,
            num_warps=min(max(run_len // _TOKENS_PER_WARP, 1), 16),
        )  # fmt: skip
        run_len //= 2
    return order


@with_fp_fusion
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
    _nearest_anchors_kernel[triton.cdiv(num_tokens, _NEAREST["TOKENS"]), num_heads](
        features, anchors, labels, anchors.stride(0), num_tokens, anchors.shape[1], WIDTH=width, **_NEAREST
    )
    return labels
