"""How the kernels of both searches find a sequence's slot, its layout, and its tokens' keys and values."""

from typing import Any

import torch
import triton
import triton.language as tl

from openattn_plugin.kernels import constants
from openattn_plugin.kernels.kv_view import KVView

MILLION = tl.constexpr(constants.MILLION)


def padded(count: int) -> int:
    """A vector length for `count` items, from few enough choices that a growing context seldom compiles again."""
    return max(triton.next_power_of_2(count), 64)


def count_multiprocessors(like: torch.Tensor) -> int:
    return torch.cuda.get_device_properties(like.device).multi_processor_count if like.is_cuda else 1


def kv_argument(kv: KVView) -> tuple[Any, ...]:
    """The view as one argument of a kernel, which only the functions below take apart."""
    block_stride, head_stride, token_stride, _ = kv.keys.stride()
    paging = () if kv.block_table is None else (kv.block_table, kv.block_table.shape[1], tl.constexpr(kv.keys.shape[2]))
    return kv.keys, kv.values, block_stride, head_stride, tl.constexpr(token_stride), *paging


@triton.jit
def locate(slots, head, NUM_HEADS: tl.constexpr):
    """For a head counted through the whole batch: its sequence's slot, its number there, and its place in the index."""
    slot, index_head = head // NUM_HEADS, head
    if slots is not None:
        slot = tl.load(slots + slot).to(tl.int64)
        index_head = slot * NUM_HEADS + head % NUM_HEADS
    return slot, head % NUM_HEADS, index_head


@triton.jit
def token_offsets(kv, slot, kv_head, positions, is_token):
    """Where the tokens' vectors start, in the keys and in the values alike."""
    if len(kv) > 5:
        blocks = tl.load(kv[5] + slot * kv[6] + positions // kv[7], is_token, other=0).to(tl.int64)
        offsets = blocks * kv[2] + kv_head * kv[3] + (positions % kv[7]).to(tl.int64) * kv[4]
    else:
        offsets = (slot * kv[2] + kv_head * kv[3]) + positions.to(tl.int64) * kv[4]
    return offsets


@triton.jit
def load_keys(kv, slot, kv_head, positions, HEAD_DIM: tl.constexpr):
    """(tokens, head dim), with zeros for the position -1."""
    offsets = token_offsets(kv, slot, kv_head, positions, positions >= 0)
    return tl.load(kv[0] + offsets[:, None] + tl.arange(0, HEAD_DIM)[None, :], positions[:, None] >= 0, other=0.0)


@triton.jit
def load_tokens(kv, slot, kv_head, positions, is_token, HEAD_DIM: tl.constexpr):
    """Keys and values (tokens, head dim), with zeros where `is_token` is false."""
    offsets = token_offsets(kv, slot, kv_head, positions, is_token)[:, None] + tl.arange(0, HEAD_DIM)[None, :]
    keys = tl.load(kv[0] + offsets, is_token[:, None], other=0.0)
    return keys, tl.load(kv[1] + offsets, is_token[:, None], other=0.0)


@triton.jit
def load_token(kv, slot, kv_head, position, HEAD_DIM: tl.constexpr):
    """One key and one value, in float32."""
    offsets = token_offsets(kv, slot, kv_head, position, True) + tl.arange(0, HEAD_DIM)
    return tl.load(kv[0] + offsets).to(tl.float32), tl.load(kv[1] + offsets).to(tl.float32)


@triton.jit
def store_token(kv, slot, kv_head, position, new_key, new_value, HEAD_DIM: tl.constexpr):
    """From pointers to one key and one value. The program may read them back."""
    coordinate = tl.arange(0, HEAD_DIM)
    offsets = token_offsets(kv, slot, kv_head, position, True) + coordinate
    tl.store(kv[0] + offsets, tl.load(new_key + coordinate))
    tl.store(kv[1] + offsets, tl.load(new_value + coordinate))
    tl.debug_barrier()


@triton.jit
def load_layout(layouts, slot):
    """The columns of `ClusterIndex.layouts`. The third is the flat search's top tokens, or the other's splits."""
    fields = layouts + slot * 5
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3), tl.load(fields + 4)


@triton.jit
def load_vectors(table, items, WIDTH: tl.constexpr):
    """Rows of a contiguous table, with zeros for the item -1."""
    offsets = items.to(tl.int64)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tl.load(table + offsets, items[:, None] >= 0, other=0.0)
