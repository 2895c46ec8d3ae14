"""The token that has just left the recent ones joins the newest decode segment. Bound by latency."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from openattn_plugin.kernels.addressing import kv_argument, load_layout, load_token, locate
from openattn_plugin.kernels.kv_view import KVView
from openattn_plugin.kernels.two_level.records import (
    CENTRE,
    DEVIATION,
    MEAN,
    MEAN_VALUE,
    PAGE_SIZE,
    IndexTensors,
    encode_residuals,
    reverse_bits,
)
from sparseattn_core.jit import with_fp_fusion


@triton.jit
def join_token(
    index, kv, slot, kv_head, index_head, seq_len, slot_mask, num_clusters, num_pages, HEAD_DIM: tl.constexpr
):
    """Prepare one head's index for the step at which its sequence has `seq_len` tokens."""
    coordinate, stride = tl.arange(0, HEAD_DIM), num_clusters * HEAD_DIM
    _, _, _, recent, first_member = load_layout(index.layouts, slot)
    position, in_use = seq_len - 1 - recent, tl.load(index.used_clusters + index_head)
    segment_len, max_clusters = tl.load(index.segments + 2 * slot), tl.load(index.segments + 2 * slot + 1)
    k, v = load_token(kv, slot, kv_head, tl.maximum(position, 0), HEAD_DIM)
    joins = tl.load(slot_mask + position, position >= first_member, other=0) != 0
    label = tl.maximum(in_use - 1, 0)
    cluster = index_head * num_clusters + label
    summary = index.summaries + (index_head * 4 * num_clusters + label) * HEAD_DIM + coordinate
    sums = index.sums + (index_head * 3 * num_clusters + label) * HEAD_DIM + coordinate
    rank, first_page = tl.load(index.counts + cluster), tl.load(index.first_pages + cluster)
    residual = (k - tl.load(summary + CENTRE * stride)) * tl.load(index.weights + index_head * HEAD_DIM + coordinate)
    key_sum, square_sum = tl.load(sums) + k, tl.load(sums + stride) + k * k
    value_sum = tl.load(sums + 2 * stride) + v
    tl.debug_barrier()  # Every thread has read what the first is about to change.

    if joins:
        page = first_page + rank // PAGE_SIZE
        cell = (index_head * num_pages + page) * PAGE_SIZE + reverse_bits(rank + label)
        code, code_scale = encode_residuals(residual[None, :], index.code_scales.dtype.element_ty)
        tl.store(index.codes + cell * (HEAD_DIM // 2) + tl.arange(0, HEAD_DIM // 2)[None, :], code)
        tl.store(index.code_scales + cell + tl.arange(0, 1), code_scale)
        tl.store(index.positions + cell, position)

        tl.store(index.counts + cluster, rank + 1)
        tl.store(sums, key_sum)
        tl.store(sums + stride, square_sum)
        tl.store(sums + 2 * stride, value_sum)
        mean = key_sum / (rank + 1)
        tl.store(summary + MEAN * stride, mean)
        tl.store(summary + DEVIATION * stride, tl.sqrt(tl.maximum(square_sum / (rank + 1) - mean * mean, 0.0)))
        tl.store(summary + MEAN_VALUE * stride, value_sum / (rank + 1))
        if (rank + 1 >= segment_len) & (in_use < max_clusters):  # The next segment's codes start from this one's mean.
            tl.store(summary + CENTRE * stride + HEAD_DIM, mean)
            tl.store(index.first_pages + cluster + 1, page + 1)
            tl.store(index.used_clusters + index_head, in_use + 1)


@with_fp_fusion
@triton.jit(do_not_specialize=["steps", "num_clusters", "num_pages"])
def _join_segment_kernel(
    index, kv, seq_lens, valid_mask, steps, mask_stride, num_clusters, num_pages,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    slot, kv_head, index_head = locate(None, tl.program_id(0).to(tl.int64), KV_HEADS)
    first_len, slot_mask = tl.load(seq_lens + slot) - steps + 1, valid_mask + slot * mask_stride
    for step in tl.range(0, steps, num_stages=1):
        join_token(index, kv, slot, kv_head, index_head, first_len + step, slot_mask, num_clusters, num_pages, HEAD_DIM)
        tl.debug_barrier()  # The next token reads what this one wrote.


def join_triton(index: IndexTensors, kv: KVView, seq_lens: Tensor, valid_mask: Tensor, steps: int) -> None:
    """In every slot, for the tokens that have left the recent ones in so many last steps."""
    (num_slots, num_kv_heads, num_clusters), num_pages = index.counts.shape, index.positions.shape[2] // PAGE_SIZE.value
    with torch.cuda.device_of(valid_mask):
        _join_segment_kernel[(num_slots * num_kv_heads,)](
            index, kv_argument(kv), seq_lens, valid_mask, steps, valid_mask.stride(0), num_clusters, num_pages,
            KV_HEADS=num_kv_heads, HEAD_DIM=kv.keys.shape[3], num_warps=1,
        )  # fmt: skip
