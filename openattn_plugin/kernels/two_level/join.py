"""An aged row joins the newest stretch. Bound by latency. A program does one head."""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from openattn_plugin.kernels.shapes import load_layout
from openattn_plugin.kernels.two_level.records import (
    CENTRE,
    DEVIATION,
    MEAN,
    MEAN_VALUE,
    PAGE_ROWS,
    encode_gaps,
    reverse_bits,
)
from sparseattn_core.jit import with_fp_fusion

if TYPE_CHECKING:
    from openattn_plugin.ops.index import Rows
    from openattn_plugin.ops.two_level.index import PagedIndex


def joined_tensors(rows: "Rows", index: "PagedIndex") -> tuple[Tensor, ...]:
    storage, is_real, codebook = rows
    return (
        storage.keys, storage.values, storage.device_length, is_real, codebook.weights, index.stretches, index.counts,
        index.sums, index.summaries, index.codes, index.steps, index.positions, index.first_pages, index.used_clusters,
    )  # fmt: skip


@triton.jit
def join_row(
    tensors, layouts, head, lag, capacity, real_stride, clusters, pool, HEADS: tl.constexpr, SIZE: tl.constexpr
):  # fmt: skip
    keys, values, length, is_real, weights, stretches, counts = tensors[:7]
    sums, summaries, codes, steps, positions, first_pages, used_clusters = tensors[7:]
    sequence, coordinate = head // HEADS, tl.arange(0, SIZE)
    _, _, _, recent, first_member = load_layout(layouts, sequence)
    position, in_use = tl.load(length, volatile=True) - 1 - lag - recent, tl.load(used_clusters + head)
    stretch_rows, most_clusters = tl.load(stretches + 2 * sequence), tl.load(stretches + 2 * sequence + 1)
    row, label = (head * capacity + tl.maximum(position, 0)) * SIZE + coordinate, tl.maximum(in_use - 1, 0)
    k, v = tl.load(keys + row).to(tl.float32), tl.load(values + row).to(tl.float32)
    joins = tl.load(is_real + sequence * real_stride + position, position >= first_member, other=0) != 0
    own, summary = head * clusters + label, summaries + (head * 4 * clusters + label) * SIZE + coordinate
    own_sums, term = sums + (head * 3 * clusters + label) * SIZE + coordinate, clusters * SIZE
    rank, first_page = tl.load(counts + own), tl.load(first_pages + own)
    gap = (k - tl.load(summary + CENTRE * term)) * tl.load(weights + head * SIZE + coordinate)
    key_sum, square_sum = tl.load(own_sums) + k, tl.load(own_sums + term) + k * k
    value_sum = tl.load(own_sums + 2 * term) + v
    tl.debug_barrier()  # Every thread has read what the first is about to change.

    if joins:
        page = first_page + rank // PAGE_ROWS
        slot = (head * pool + page) * PAGE_ROWS + reverse_bits(rank + label)
        code, step = encode_gaps(gap[None, :], steps.dtype.element_ty)
        tl.store(codes + slot * (SIZE // 2) + tl.arange(0, SIZE // 2)[None, :], code)
        tl.store(steps + slot + tl.arange(0, 1), step)
        tl.store(positions + slot, position)

        tl.store(counts + own, rank + 1)
        tl.store(own_sums, key_sum)
        tl.store(own_sums + term, square_sum)
        tl.store(own_sums + 2 * term, value_sum)
        mean = key_sum / (rank + 1)
        tl.store(summary + MEAN * term, mean)
        tl.store(summary + DEVIATION * term, tl.sqrt(tl.maximum(square_sum / (rank + 1) - mean * mean, 0.0)))
        tl.store(summary + MEAN_VALUE * term, value_sum / (rank + 1))
        if (rank + 1 >= stretch_rows) & (in_use < most_clusters):
            tl.store(summary + CENTRE * term + SIZE, mean)
            tl.store(first_pages + own + 1, page + 1)
            tl.store(used_clusters + head, in_use + 1)


@with_fp_fusion
@triton.jit(do_not_specialize=["lag", "clusters", "pool"])
def _join_page_kernel(
    tensors, layouts, lag, capacity, real_stride, clusters, pool, HEADS: tl.constexpr, SIZE: tl.constexpr
):  # fmt: skip
    join_row(tensors, layouts, tl.program_id(0).to(tl.int64), lag, capacity, real_stride, clusters, pool, HEADS, SIZE)


def join_triton(rows: "Rows", index: "PagedIndex", lag: int) -> None:
    (batch, heads, capacity, size), clusters = rows.storage.keys.shape, index.counts.shape[-1]
    with torch.cuda.device_of(rows.is_real):
        _join_page_kernel[(batch * heads,)](
            joined_tensors(rows, index), index.layouts, lag, capacity, rows.is_real.stride(0), clusters, index.pool,
            HEADS=heads, SIZE=size, num_warps=1,
        )  # fmt: skip
