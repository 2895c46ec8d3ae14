"""An aged row joins its nearest cluster, or the strays. A program does one head.

Bound by latency, so what doesn't depend on the row is loaded before it.
"""

import torch
import triton
import triton.language as tl

from openattn_plugin.kernels.shapes import load_layout, padded
from openattn_plugin.kernels.two_level.records import (
    CENTRE,
    DEVIATION,
    FILL_BITS,
    MEAN,
    MEAN_VALUE,
    PAGE_ROWS,
    load_summary,
    reverse_bits,
)
from openattn_plugin.ops.index import Rows
from openattn_plugin.ops.two_level import codebook
from openattn_plugin.ops.two_level.index import PagedIndex

_STRAYS, _CODE_LIMIT = tl.constexpr(codebook.STRAYS), tl.constexpr(codebook.CODE_LIMIT)
_DIRECTIONS = tl.constexpr(codebook.DIRECTIONS)
_LAUNCH = {"num_warps": 16}


@triton.jit
def _digits(gap, step):
    digits = tl.where(step > 0, tl.floor(gap / tl.where(step > 0, step, 1.0)), 0.0)
    return tl.minimum(tl.maximum(digits, -8.0), 7.0)


@triton.jit(do_not_specialize=["lag", "clusters", "pool"])
def _join_page_kernel(
    keys, values, length, is_real, layouts, weights, directions, reaches, counts, sums, summaries, codes, steps,
    positions, pages, last_pages, used_pages, lag, capacity, real_stride, clusters, pool,
    HEADS: tl.constexpr, SIZE: tl.constexpr, CLUSTERS: tl.constexpr,
):  # fmt: skip
    head, coordinate, cluster = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE), tl.arange(0, CLUSTERS)
    _, own_clusters, _, recent, first_member = load_layout(layouts, head // HEADS)
    position, centres = (
        tl.load(length) - 1 - lag - recent,
        load_summary(summaries, head, CENTRE, cluster, clusters, SIZE),
    )
    weight, next_page = tl.load(weights + head * SIZE + coordinate), tl.load(used_pages + head)
    reach = tl.load(reaches + head * clusters + cluster, cluster < clusters, other=0.0)
    axes = tl.load(directions + (head * SIZE + coordinate[:, None]) * _DIRECTIONS + tl.arange(0, _DIRECTIONS)[None, :])
    row = (head * capacity + tl.maximum(position, 0)) * SIZE + coordinate
    k, v = tl.load(keys + row).to(tl.float32), tl.load(values + row).to(tl.float32)
    joins = tl.load(is_real + head // HEADS * real_stride + position, position >= first_member, other=0) != 0

    gaps = k[None, :] - centres
    distances = tl.sum(gaps * gaps * weight[None, :], 1)
    for turn in tl.static_range(_DIRECTIONS):
        along = tl.sum(gaps * tl.sum(tl.where(tl.arange(0, _DIRECTIONS)[None, :] == turn, axes, 0.0), 1)[None, :], 1)
        distances += along * along
    distances = tl.where((cluster != _STRAYS) & (cluster < own_clusters), distances, float("inf"))
    label = tl.min(tl.where((distances == tl.min(distances, 0)) & (distances <= reach), cluster, clusters), 0)
    label = tl.where(label < clusters, label, _STRAYS)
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


def join_triton(rows: Rows, index: PagedIndex, lag: int) -> None:
    (storage, is_real, fitted), (batch, heads, clusters) = rows, index.counts.shape
    with torch.cuda.device_of(is_real):
        _join_page_kernel[(batch * heads,)](
            storage.keys, storage.values, storage.device_length, is_real, index.layouts,
            fitted.weights, fitted.directions, fitted.reaches, index.counts, index.sums, index.summaries,
            index.codes, index.steps, index.positions, index.pages, index.last_pages, index.used_pages,
            lag, storage.capacity, is_real.stride(0), clusters, index.pages.shape[-1],
            HEADS=heads, SIZE=storage.keys.shape[3], CLUSTERS=padded(clusters), **_LAUNCH,
        )  # fmt: skip
