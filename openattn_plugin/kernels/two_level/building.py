"""Fitting the clusters and coding the rows, straight from the stored keys. It uses no atomics, so it is repeatable."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from openattn_plugin.kernels import constants
from openattn_plugin.kernels.shapes import load_rows
from openattn_plugin.kernels.two_level.records import FILL_BITS, PAGE_ROWS, STRAYS, encode_gaps
from sparseattn_core.jit import with_fp_fusion

_DIRECTIONS = tl.constexpr(constants.DIRECTIONS)
_ROWS, _CLUSTERS, _SUMMED_ROWS = tl.constexpr(64), tl.constexpr(64), tl.constexpr(1024)
_MOST_PARTS = tl.constexpr(constants.SAMPLE_ROWS // _SUMMED_ROWS.value)


@triton.jit
def _through_metric(x, weight, directions):
    """Rows times the matrix M for which x·M·x is the squared distance."""
    result = x * weight[None, :]
    for turn in tl.static_range(_DIRECTIONS):
        direction = tl.load(directions + tl.arange(0, x.shape[1]) * _DIRECTIONS + turn)[None, :]
        result += tl.sum(x * direction, 1)[:, None] * direction
    return result


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters", "parts"])
def _centres_kernel(sums, centres, weights, directions, lengths, clusters, parts, SIZE: tl.constexpr):
    """Move a centre to the mean of its rows, if `sums` has any, and measure it from the mean key. Bound by latency."""
    cluster, head, coordinate = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1).to(tl.int64), tl.arange(0, SIZE)
    centres += head * clusters * SIZE
    own = load_rows(centres, cluster, SIZE)
    if sums is not None:
        part = tl.arange(0, _MOST_PARTS)[:, None]
        own_sums = sums + ((head * parts + part) * clusters + cluster[None, :]) * (SIZE + 2)
        count = tl.sum(tl.load(own_sums + SIZE + 1, part < parts, other=0.0), 0, keep_dims=True)
        key_sum = tl.sum(tl.load(own_sums + coordinate[None, :], part < parts, other=0.0), 0, keep_dims=True)
        own = tl.where(count > 0, key_sum / tl.maximum(count, 1.0), own)
        tl.store(centres + cluster[:, None] * SIZE + coordinate[None, :], own, cluster[:, None] != STRAYS)
    own -= tl.load(centres + STRAYS * SIZE + coordinate)[None, :]
    seen = _through_metric(own, tl.load(weights + head * SIZE + coordinate), directions + head * SIZE * _DIRECTIONS)
    tl.store(lengths + head * clusters + cluster, tl.sum(own * seen, 1))


@with_fp_fusion
@triton.jit(do_not_specialize=["count", "clusters"])
def _nearest_kernel(
    keys, rows, centres, lengths, weights, directions, labels, distances, capacity, count, clusters, SIZE: tl.constexpr
):
    """Bound by the products, which are in tf32 about the mean key. A program takes a tile of one head's rows."""
    head, coordinate = tl.program_id(1).to(tl.int64), tl.arange(0, SIZE)
    item = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    centres, directions = centres + head * clusters * SIZE, directions + head * SIZE * _DIRECTIONS
    weight, mean = tl.load(weights + head * SIZE + coordinate), tl.load(centres + STRAYS * SIZE + coordinate)
    keys, row = keys + head * capacity * SIZE, tl.load(rows + item, item < count, other=-1)
    seen = _through_metric(load_rows(keys, row, SIZE) - mean[None, :], weight, directions)
    best, label = tl.full([_ROWS], float("-inf"), tl.float32), tl.full([_ROWS], STRAYS, tl.int32)
    for start in tl.range(0, clusters, _CLUSTERS, num_stages=1):
        cluster = start + tl.arange(0, _CLUSTERS)
        is_fitted = (cluster != STRAYS) & (cluster < clusters)
        own = load_rows(centres, tl.where(is_fitted, cluster, STRAYS), SIZE) - mean[None, :]
        length = tl.load(lengths + head * clusters + cluster, is_fitted, other=float("inf"))
        products = tl.dot(seen, own.T) - length[None, :] / 2
        closeness, place = tl.max(tl.where(products == products, products, float("-inf")), 1, return_indices=True)
        best, label = tl.maximum(best, closeness), tl.where(closeness > best, start + place, label)
    gaps = load_rows(keys, row, SIZE) - load_rows(centres, label, SIZE)
    tl.store(labels + head * count + item, label, item < count)
    tl.store(distances + head * count + item, tl.sum(gaps * _through_metric(gaps, weight, directions), 1), item < count)


def nearest_triton(
    keys: Tensor, rows: Tensor, centres: Tensor, weights: Tensor, directions: Tensor, sums: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """For `rows` of `keys` (heads, capacity, head size), the nearest fitted centre and the squared distance.

    Given the last round's `sums`, it first moves the contiguous `centres`.
    """
    (heads, capacity, size), clusters = keys.shape, centres.shape[1]
    labels, distances = rows.new_empty(heads, len(rows)), centres.new_empty(heads, len(rows))
    lengths, parts = centres.new_empty(heads, clusters), 0 if sums is None else sums.shape[1]
    with torch.cuda.device_of(keys):
        _centres_kernel[clusters, heads](sums, centres, weights, directions, lengths, clusters, parts, SIZE=size)
        _nearest_kernel[triton.cdiv(len(rows), _ROWS.value), heads](
            keys, rows, centres, lengths, weights, directions, labels, distances, capacity, len(rows), clusters,
            SIZE=size,
        )  # fmt: skip
    return labels, distances


@with_fp_fusion
@triton.jit(do_not_specialize=["count", "clusters"])
def _gather_kernel(keys, rows, labels, distances, sums, capacity, count, clusters, SIZE: tl.constexpr):
    """Bound by the one-hot products. A program sums a stretch of one head's rows for a tile of its clusters."""
    part, head, term = tl.program_id(0), tl.program_id(2).to(tl.int64), tl.arange(0, 16)[None, :]
    cluster = tl.program_id(1) * _CLUSTERS + tl.arange(0, _CLUSTERS)[:, None]
    key_sums, others = tl.zeros([_CLUSTERS, SIZE], tl.float32), tl.zeros([_CLUSTERS, 16], tl.float32)
    for start in tl.range(part * _SUMMED_ROWS, tl.minimum((part + 1) * _SUMMED_ROWS, count), _ROWS, num_stages=1):
        item = start + tl.arange(0, _ROWS)
        own = load_rows(keys + head * capacity * SIZE, tl.load(rows + item, item < count, other=-1), SIZE)
        one_hot = cluster == tl.load(labels + head * count + item, item < count, other=-1).to(tl.int32)[None, :]
        distance = tl.load(distances + head * count + item, item < count, other=0.0)
        key_sums = tl.dot(one_hot.to(own.dtype), own, key_sums)
        others = tl.dot(one_hot.to(tl.float32), tl.where(term == 0, distance[:, None], 1.0), others)
    own_sums = sums + ((head * tl.num_programs(0) + part) * clusters + cluster) * (SIZE + 2)
    tl.store(own_sums + tl.arange(0, SIZE)[None, :], key_sums, cluster < clusters)
    tl.store(own_sums + SIZE + term, others, (cluster < clusters) & (term < 2))


def fit_centres_triton(
    keys: Tensor, rows: Tensor, centres: Tensor, weights: Tensor, directions: Tensor, rounds: int
) -> tuple[Tensor, Tensor]:
    """Lloyd's rounds from contiguous `centres`, the mean key first. It gives them and their mean squared distances."""
    (heads, capacity, size), clusters = keys.shape, centres.shape[1]
    grid = triton.cdiv(len(rows), _SUMMED_ROWS.value), triton.cdiv(clusters, _CLUSTERS.value), heads
    sums = centres.new_empty(heads, grid[0], clusters, size + 2)
    for turn in range(rounds + 1):
        nearest = nearest_triton(keys, rows, centres, weights, directions, sums if turn else None)
        with torch.cuda.device_of(keys):
            _gather_kernel[grid](keys, rows, *nearest, sums, capacity, len(rows), clusters, SIZE=size)
    distances, counts = sums[..., size:].sum(1).unbind(-1)
    return centres, distances / counts.clamp(min=1)


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters"])
def _encode_kernel(keys, positions, records, centres, weights, codes, steps, capacity, clusters, SIZE: tl.constexpr):
    """Bound by gathering the keys. A program takes one page."""
    head, coordinate = tl.program_id(1).to(tl.int64), tl.arange(0, SIZE)
    page = head * tl.num_programs(0) + tl.program_id(0)
    slot, cluster = page * PAGE_ROWS + tl.arange(0, PAGE_ROWS), tl.load(records + page) >> FILL_BITS
    centre = tl.load(centres + (head * clusters + cluster) * SIZE + coordinate).to(tl.float32)
    gaps = load_rows(keys + head * capacity * SIZE, tl.load(positions + slot), SIZE) - centre[None, :]
    code, step = encode_gaps(gaps * tl.load(weights + head * SIZE + coordinate)[None, :], steps.dtype.element_ty)
    tl.store(codes + slot[:, None] * (SIZE // 2) + tl.arange(0, SIZE // 2)[None, :], code)
    tl.store(steps + slot, step)


def encode_pages_triton(
    keys: Tensor, positions: Tensor, records: Tensor, centres: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    batch, heads, capacity, size = keys.shape
    codes, steps = keys.new_empty(*positions.shape, size // 2, dtype=torch.int8), keys.new_empty(positions.shape)
    with torch.cuda.device_of(keys):
        _encode_kernel[records.shape[-1], batch * heads](
            keys, positions, records, centres, weights, codes, steps, capacity, centres.shape[2], SIZE=size
        )
    return codes, steps
