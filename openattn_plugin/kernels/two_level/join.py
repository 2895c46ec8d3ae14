"""An aged row joins the newest stretch. Bound by latency. A program does one head."""

import torch
import triton
import triton.language as tl

from openattn_plugin.kernels.shapes import load_layout
from openattn_plugin.kernels.two_level.records import (
    CENTRE,
    DEVIATION,
    FILL_BITS,
    MEAN,
    MEAN_VALUE,
    PAGE_ROWS,
    reverse_bits,
)
from openattn_plugin.ops.index import Rows
from openattn_plugin.ops.two_level import codebook
from openattn_plugin.ops.two_level.index import PagedIndex

_CODE_LIMIT = tl.constexpr(codebook.CODE_LIMIT)


@triton.jit
def _digits(gap, step):
    digits = tl.where(step > 0, tl.floor(gap / tl.where(step > 0, step, 1.0)), 0.0)
    return tl.minimum(tl.maximum(digits, -8.0), 7.0)


@triton.jit(do_not_specialize=["lag", "clusters", "pool"])
def _join_page_kernel(
    keys, values, length, is_real, layouts, stretches, weights, counts, sums, summaries, codes, steps,
    positions, pages, last_pages, used_pages, used_clusters, lag, capacity, real_stride, clusters, pool,
    HEADS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    head, coordinate = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    sequence = head // HEADS
    _, _, _, recent, first_member = load_layout(layouts, sequence)
    position, in_use = tl.load(length) - 1 - lag - recent, tl.load(used_clusters + head)
    stretch_rows, most_clusters = tl.load(stretches + 2 * sequence), tl.load(stretches + 2 * sequence + 1)
    weight, next_page = tl.load(weights + head * SIZE + coordinate), tl.load(used_pages + head)
    row, label = (head * capacity + tl.maximum(position, 0)) * SIZE + coordinate, tl.maximum(in_use - 1, 0)
    k, v = tl.load(keys + row).to(tl.float32), tl.load(values + row).to(tl.float32)
    joins = tl.load(is_real + sequence * real_stride + position, position >= first_member, other=0) != 0
    if joins:
        own, summary = head * clusters + label, summaries + (head * 4 * clusters + label) * SIZE + coordinate
        own_sums, term = sums + (head * 3 * clusters + label) * SIZE + coordinate, clusters * SIZE
        rank, last_page = tl.load(counts + own), tl.load(last_pages + own)
        gap = (k - tl.load(summary + CENTRE * term)) * weight
        key_sum, square_sum = tl.load(own_sums) + k, tl.load(own_sums + term) + k * k
        value_sum = tl.load(own_sums + 2 * term) + v
        tl.debug_barrier()  # Every thread has read what the first is about to change.

        needs_page = rank % PAGE_ROWS == 0
        page = tl.where(needs_page, next_page, last_page)
        tl.store(counts + own, rank + 1)
        tl.store(last_pages + own, page)
        tl.store(used_pages + head, next_page + needs_page.to(tl.int32))
        tl.store(pages + head * pool + page, (label << FILL_BITS) + rank % PAGE_ROWS + 1)

        slot = (head * pool + page) * PAGE_ROWS + reverse_bits(rank + label)
        step = (tl.max(tl.abs(gap), 0) / _CODE_LIMIT).to(steps.dtype.element_ty)
        halves = _digits(gap, step.to(tl.float32)).reshape(2, SIZE // 2)
        code = tl.sum(tl.where(tl.arange(0, 2)[:, None] == 0, halves + 8, halves * 16), 0)
        tl.store(codes + slot * (SIZE // 2) + tl.arange(0, SIZE // 2), code.to(tl.int8))
        tl.store(steps + slot, step)
        tl.store(positions + slot, position)

        tl.store(own_sums, key_sum)
        tl.store(own_sums + term, square_sum)
        tl.store(own_sums + 2 * term, value_sum)
        mean = key_sum / (rank + 1)
        tl.store(summary + MEAN * term, mean)
        tl.store(summary + DEVIATION * term, tl.sqrt(tl.maximum(square_sum / (rank + 1) - mean * mean, 0.0)))
        tl.store(summary + MEAN_VALUE * term, value_sum / (rank + 1))
        if (rank + 1 >= stretch_rows) & (in_use < most_clusters):
            tl.store(summary + CENTRE * term + SIZE, mean)
            tl.store(used_clusters + head, in_use + 1)


def join_triton(rows: Rows, index: PagedIndex, lag: int) -> None:
    (storage, is_real, fitted), (batch, heads, clusters) = rows, index.counts.shape
    with torch.cuda.device_of(is_real):
        _join_page_kernel[(batch * heads,)](
            storage.keys, storage.values, storage.device_length, is_real, index.layouts,
            index.stretches, fitted.weights, index.counts, index.sums, index.summaries,
            index.codes, index.steps, index.positions, index.pages, index.last_pages, index.used_pages, index.used_clusters,
            lag, storage.capacity, is_real.stride(0), clusters, index.pages.shape[-1],
            HEADS=heads, SIZE=storage.keys.shape[3], num_warps=1,
        )  # fmt: skip
