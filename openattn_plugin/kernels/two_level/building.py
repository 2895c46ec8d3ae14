"""Fitting the clusters and coding the keys, straight from the cache. It uses no atomics, so it is repeatable."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from openattn_plugin.kernels import constants
from openattn_plugin.kernels.addressing import kv_argument, load_keys, load_vectors
from openattn_plugin.kernels.kv_view import KVView
from openattn_plugin.kernels.two_level.records import FILL_BITS, OUTLIERS, PAGE_SIZE, encode_residuals
from sparseattn_core.jit import with_fp_fusion

_DIRECTIONS = tl.constexpr(constants.DIRECTIONS)
_TOKENS, _CLUSTERS, _SPLIT_LEN = tl.constexpr(64), tl.constexpr(64), tl.constexpr(1024)
_MAX_SPLITS = tl.constexpr(constants.SAMPLE_TOKENS // _SPLIT_LEN.value)


@triton.jit
def _through_metric(x, weight, directions):
    """Vectors times the matrix M for which x·M·x is the squared distance."""
    result = x * weight[None, :]
    for n in tl.static_range(_DIRECTIONS):
        direction = tl.load(directions + tl.arange(0, x.shape[1]) * _DIRECTIONS + n)[None, :]
        result += tl.sum(x * direction, 1)[:, None] * direction
    return result


@with_fp_fusion
@triton.jit(do_not_specialize=["num_clusters", "num_splits"])
def _centres_kernel(sums, centres, weights, directions, norms, num_clusters, num_splits, HEAD_DIM: tl.constexpr):
    """Move a centre to the mean of its keys, if `sums` has any, and measure it from the mean key. Bound by latency."""
    cluster, head = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1).to(tl.int64)
    centres, coordinate = centres + head * num_clusters * HEAD_DIM, tl.arange(0, HEAD_DIM)
    centre = load_vectors(centres, cluster, HEAD_DIM)
    if sums is not None:
        split = tl.arange(0, _MAX_SPLITS)[:, None]
        split_sums = sums + ((head * num_splits + split) * num_clusters + cluster[None, :]) * (HEAD_DIM + 2)
        count = tl.sum(tl.load(split_sums + HEAD_DIM + 1, split < num_splits, other=0.0), 0, keep_dims=True)
        key_sum = tl.sum(tl.load(split_sums + coordinate[None, :], split < num_splits, other=0.0), 0, keep_dims=True)
        centre = tl.where(count > 0, key_sum / tl.maximum(count, 1.0), centre)
        tl.store(centres + cluster[:, None] * HEAD_DIM + coordinate[None, :], centre, cluster[:, None] != OUTLIERS)
    centre -= tl.load(centres + OUTLIERS * HEAD_DIM + coordinate)[None, :]
    weight = tl.load(weights + head * HEAD_DIM + coordinate)
    weighted = _through_metric(centre, weight, directions + head * HEAD_DIM * _DIRECTIONS)
    tl.store(norms + head * num_clusters + cluster, tl.sum(centre * weighted, 1))


@with_fp_fusion
@triton.jit(do_not_specialize=["count", "num_clusters"])
def _nearest_kernel(
    kv, positions, centres, norms, weights, directions, labels, distances, count, num_clusters, HEAD_DIM: tl.constexpr
):
    """Bound by the products, which are in tf32 about the mean key. A program takes a tile of one head's keys."""
    head, coordinate = tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    item = tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)
    centres, directions = centres + head * num_clusters * HEAD_DIM, directions + head * HEAD_DIM * _DIRECTIONS
    weight, mean = tl.load(weights + head * HEAD_DIM + coordinate), tl.load(centres + OUTLIERS * HEAD_DIM + coordinate)
    tokens = tl.load(positions + item, item < count, other=-1)
    weighted = _through_metric(load_keys(kv, 0, head, tokens, HEAD_DIM) - mean[None, :], weight, directions)
    best, label = tl.full([_TOKENS], float("-inf"), tl.float32), tl.full([_TOKENS], OUTLIERS, tl.int32)
    for start in tl.range(0, num_clusters, _CLUSTERS, num_stages=1):
        cluster = start + tl.arange(0, _CLUSTERS)
        is_fitted = (cluster != OUTLIERS) & (cluster < num_clusters)
        tile = load_vectors(centres, tl.where(is_fitted, cluster, OUTLIERS), HEAD_DIM) - mean[None, :]
        norm = tl.load(norms + head * num_clusters + cluster, is_fitted, other=float("inf"))
        products = tl.dot(weighted, tile.T) - norm[None, :] / 2
        closeness, place = tl.max(tl.where(products == products, products, float("-inf")), 1, return_indices=True)
        best, label = tl.maximum(best, closeness), tl.where(closeness > best, start + place, label)
    residuals = load_keys(kv, 0, head, tokens, HEAD_DIM) - load_vectors(centres, label, HEAD_DIM)
    distance = tl.sum(residuals * _through_metric(residuals, weight, directions), 1)
    tl.store(labels + head * count + item, label, item < count)
    tl.store(distances + head * count + item, distance, item < count)


def nearest_triton(
    kv: KVView, positions: Tensor, centres: Tensor, weights: Tensor, directions: Tensor, sums: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """For the keys at `positions` of a view with one slot, the nearest fitted centre and the squared distance.

    Given the last round's `sums`, it first moves the contiguous `centres`.
    """
    (num_heads, num_clusters, head_dim), count = centres.shape, len(positions)
    labels, distances = positions.new_empty(num_heads, count), centres.new_empty(num_heads, count)
    norms, num_splits = centres.new_empty(num_heads, num_clusters), 0 if sums is None else sums.shape[1]
    with torch.cuda.device_of(centres):
        _centres_kernel[num_clusters, num_heads](
            sums, centres, weights, directions, norms, num_clusters, num_splits, HEAD_DIM=head_dim
        )
        _nearest_kernel[triton.cdiv(count, _TOKENS.value), num_heads](
            kv_argument(kv), positions, centres, norms, weights, directions, labels, distances, count, num_clusters,
            HEAD_DIM=head_dim,
        )  # fmt: skip
    return labels, distances


@with_fp_fusion
@triton.jit(do_not_specialize=["count", "num_clusters"])
def _gather_kernel(kv, positions, labels, distances, sums, count, num_clusters, HEAD_DIM: tl.constexpr):
    """Bound by the one-hot products. A program sums one split of one head's keys for a tile of its clusters.

    After a cluster's sum of keys come its sum of squared distances and its count.
    """
    split, head, term = tl.program_id(0), tl.program_id(2).to(tl.int64), tl.arange(0, 16)[None, :]
    cluster = tl.program_id(1) * _CLUSTERS + tl.arange(0, _CLUSTERS)[:, None]
    key_sums, others = tl.zeros([_CLUSTERS, HEAD_DIM], tl.float32), tl.zeros([_CLUSTERS, 16], tl.float32)
    for start in tl.range(split * _SPLIT_LEN, tl.minimum((split + 1) * _SPLIT_LEN, count), _TOKENS, num_stages=1):
        item = start + tl.arange(0, _TOKENS)
        keys = load_keys(kv, 0, head, tl.load(positions + item, item < count, other=-1), HEAD_DIM)
        one_hot = cluster == tl.load(labels + head * count + item, item < count, other=-1).to(tl.int32)[None, :]
        distance = tl.load(distances + head * count + item, item < count, other=0.0)
        key_sums = tl.dot(one_hot.to(keys.dtype), keys, key_sums)
        others = tl.dot(one_hot.to(tl.float32), tl.where(term == 0, distance[:, None], 1.0), others)
    sums += ((head * tl.num_programs(0) + split) * num_clusters + cluster) * (HEAD_DIM + 2)
    tl.store(sums + tl.arange(0, HEAD_DIM)[None, :], key_sums, cluster < num_clusters)
    tl.store(sums + HEAD_DIM + term, others, (cluster < num_clusters) & (term < 2))


def fit_centres_triton(
    kv: KVView, positions: Tensor, centres: Tensor, weights: Tensor, directions: Tensor, rounds: int
) -> tuple[Tensor, Tensor]:
    """Lloyd's rounds from contiguous `centres`, the mean key first. It gives them and their mean squared distances."""
    (num_heads, num_clusters, head_dim), count = centres.shape, len(positions)
    grid = triton.cdiv(count, _SPLIT_LEN.value), triton.cdiv(num_clusters, _CLUSTERS.value), num_heads
    sums, kv_arg = centres.new_empty(num_heads, grid[0], num_clusters, head_dim + 2), kv_argument(kv)
    for turn in range(rounds + 1):
        nearest = nearest_triton(kv, positions, centres, weights, directions, sums if turn else None)
        with torch.cuda.device_of(centres):
            _gather_kernel[grid](kv_arg, positions, *nearest, sums, count, num_clusters, HEAD_DIM=head_dim)
    distances, counts = sums[..., head_dim:].sum(1).unbind(-1)
    return centres, distances / counts.clamp(min=1)


@with_fp_fusion
@triton.jit(do_not_specialize=["num_clusters"])
def _encode_kernel(
    kv, positions, records, centres, weights, codes, code_scales, num_clusters,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    """Bound by gathering the keys. A program takes one page."""
    head, coordinate = tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    page = head * tl.num_programs(0) + tl.program_id(0)
    cell, cluster = page * PAGE_SIZE + tl.arange(0, PAGE_SIZE), tl.load(records + page) >> FILL_BITS
    centre = tl.load(centres + (head * num_clusters + cluster) * HEAD_DIM + coordinate).to(tl.float32)
    residuals = load_keys(kv, head // KV_HEADS, head % KV_HEADS, tl.load(positions + cell), HEAD_DIM) - centre[None, :]
    weight = tl.load(weights + head * HEAD_DIM + coordinate)[None, :]
    code, code_scale = encode_residuals(residuals * weight, code_scales.dtype.element_ty)
    tl.store(codes + cell[:, None] * (HEAD_DIM // 2) + tl.arange(0, HEAD_DIM // 2)[None, :], code)
    tl.store(code_scales + cell, code_scale)


def encode_pages_triton(
    kv: KVView, positions: Tensor, records: Tensor, centres: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    num_slots, num_kv_heads, num_clusters, head_dim = centres.shape
    codes = centres.new_empty(*positions.shape, head_dim // 2, dtype=torch.int8)
    code_scales = centres.new_empty(positions.shape)
    with torch.cuda.device_of(centres):
        _encode_kernel[records.shape[-1], num_slots * num_kv_heads](
            kv_argument(kv), positions, records, centres, weights, codes, code_scales, num_clusters,
            KV_HEADS=num_kv_heads, HEAD_DIM=head_dim,
        )  # fmt: skip
    return codes, code_scales
