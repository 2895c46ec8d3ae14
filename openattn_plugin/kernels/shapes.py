"""What the kernels of both searches agree on."""

import torch
import triton
import triton.language as tl

from openattn_plugin.kernels import constants

MILLION = tl.constexpr(constants.MILLION)


def padded(count: int) -> int:
    """A vector length for `count` items, from few enough choices that a growing context seldom compiles again."""
    return max(triton.next_power_of_2(count), 64)


def count_multiprocessors(like: torch.Tensor) -> int:
    return torch.cuda.get_device_properties(like.device).multi_processor_count if like.is_cuda else 1


@triton.jit
def load_layout(layouts, sequence):
    """Millionths, clusters, the search's own number, recent rows, and the first position after the sink."""
    own = layouts + sequence * 5
    return tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3), tl.load(own + 4)


@triton.jit
def load_rows(stored, rows, SIZE: tl.constexpr):
    """Keys or values of one head, with zeros for the position -1."""
    places = rows.to(tl.int64)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    return tl.load(stored + places, rows[:, None] >= 0, other=0.0)
