"""What the step's kernels agree on. A head is one query head of one sequence."""

import triton
import triton.language as tl

from openattn_plugin.ops import allocation, layout, selection_torch, settings, storage

MILLION = tl.constexpr(layout.MILLION)
NO_ERROR = tl.constexpr(allocation.NO_ERROR)
NO_SCORE = tl.constexpr(selection_torch.NO_SCORE)
ROW_TILE = tl.constexpr(storage.ROW_TILE)
TOP_SLOTS = tl.constexpr(settings.MAX_TOP_ROWS)
CLUSTER_RANK, CODE_RANK = tl.constexpr(16), tl.constexpr(32)


def padded(count: int) -> int:
    """A vector length for `count` items, from few enough choices that a growing context seldom compiles again."""
    return max(triton.next_power_of_2(count), 64)


@triton.jit
def load_layout(layouts, sequence):
    """Millionths, clusters, top rows, recent rows, and the first position after the sink."""
    own = layouts + sequence * 5
    return tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3), tl.load(own + 4)


@triton.jit
def load_query(q, head, scale, SIZE: tl.constexpr):
    return tl.load(q + head * SIZE + tl.arange(0, SIZE)).to(tl.float32) * scale


@triton.jit
def load_rows(stored, rows, SIZE: tl.constexpr):
    """Keys or values of one KV head in float32, with zeros for the position -1."""
    places = rows.to(tl.int64)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    return tl.load(stored + places, rows[:, None] >= 0, other=0.0).to(tl.float32)
