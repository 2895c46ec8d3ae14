"""Building an index: nearest centroids, and the sums of each cluster. Neither uses atomics, so both are repeatable."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from openattn_plugin.kernels.addressing import kv_argument, load_tokens, padded
from openattn_plugin.kernels.kv_view import KVView
from sparseattn_core.jit import with_fp_fusion

_TILE, _TILES = 64, 32


@with_fp_fusion
@triton.jit(do_not_specialize=["num_points", "num_clusters"])
def _assign_kernel(
    points, centroids, labels, sums, counts, num_points, num_clusters,
    RANK: tl.constexpr, CLUSTERS: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Bound by the comparisons. A program labels 2,048 points of one head, and sums them by a one-hot product."""
    split, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    cluster, coordinate = tl.arange(0, CLUSTERS), tl.arange(0, RANK)
    offsets = cluster[:, None] * RANK + coordinate[None, :]
    centres = tl.load(centroids + head * num_clusters * RANK + offsets, cluster[:, None] < num_clusters, other=0.0)
    bias = tl.where(cluster < num_clusters, -0.5 * tl.sum(centres * centres, 1), float("-inf"))
    point_sums, sizes = tl.zeros([CLUSTERS, RANK], tl.float32), tl.zeros([CLUSTERS], tl.float32)
    for start in range(split * TILES * TILE, tl.minimum((split + 1) * TILES * TILE, num_points), TILE):
        point = start + tl.arange(0, TILE)
        is_point = point < num_points
        x = tl.load(points + (head * num_points + point[:, None]) * RANK + coordinate, is_point[:, None], other=0.0)
        closeness = tl.dot(centres, x.T, input_precision="tf32x3") + bias[:, None]
        label = tl.min(tl.where(closeness == tl.max(closeness, 0)[None, :], cluster[:, None], num_clusters - 1), 0)
        tl.store(labels + head * num_points + point, label, is_point)
        one_hot = ((cluster[:, None] == label[None, :]) & is_point[None, :]).to(tl.float32)
        point_sums = tl.dot(one_hot, x, point_sums)
        sizes += tl.sum(one_hot, 1)
    first = (head * tl.num_programs(0) + split) * CLUSTERS
    tl.store(sums + first * RANK + offsets, point_sums)
    tl.store(counts + first + cluster, sizes)


def assign_triton(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (num_heads, num_points, rank), num_clusters = points.shape, centroids.shape[1]
    num_splits, width = triton.cdiv(num_points, _TILE * _TILES), padded(num_clusters)
    labels = points.new_empty(num_heads, num_points, dtype=torch.int16)
    sums, counts = points.new_empty(num_heads, num_splits, width, rank), points.new_empty(num_heads, num_splits, width)
    with torch.cuda.device_of(points):
        _assign_kernel[num_splits, num_heads](
            points.contiguous(), centroids.contiguous(), labels, sums, counts, num_points, num_clusters,
            RANK=rank, CLUSTERS=width, TILE=_TILE, TILES=_TILES, num_warps=8, num_stages=1,
        )  # fmt: skip
    return labels, sums.sum(1)[:, :num_clusters], counts.sum(1)[:, :num_clusters]


@with_fp_fusion
@triton.jit(do_not_specialize=["num_clusters"])
def _sums_kernel(
    kv, members, starts, counts, sums, capacity, num_clusters,
    NUM_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Bound by gathering the tokens. A program walks the member list of one cluster of one head."""
    cluster, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    members += head * capacity + tl.load(starts + head * num_clusters + cluster)
    count = tl.load(counts + head * num_clusters + cluster)
    key_sums, square_sums = tl.zeros([TILE, HEAD_DIM], tl.float32), tl.zeros([TILE, HEAD_DIM], tl.float32)
    value_sums = tl.zeros([TILE, HEAD_DIM], tl.float32)
    for start in range(0, count, TILE):
        rank = start + tl.arange(0, TILE)
        positions = tl.load(members + rank, rank < count)
        k, v = load_tokens(kv, head // NUM_HEADS, head % NUM_HEADS // GROUP, positions, rank < count, HEAD_DIM)
        key_sums += k.to(tl.float32)
        square_sums += k.to(tl.float32) * k.to(tl.float32)
        value_sums += v.to(tl.float32)
    sums += (head * 3 * num_clusters + cluster) * HEAD_DIM + tl.arange(0, HEAD_DIM)
    tl.store(sums, tl.sum(key_sums, 0))
    tl.store(sums + num_clusters * HEAD_DIM, tl.sum(square_sums, 0))
    tl.store(sums + 2 * num_clusters * HEAD_DIM, tl.sum(value_sums, 0))


def cluster_sums_triton(kv: KVView, members: Tensor, starts: Tensor, counts: Tensor) -> Tensor:
    """The sums of k, k² and v, for member lists (slots, heads, capacity) with no gaps between them."""
    (num_slots, num_heads, num_clusters), (_, num_kv_heads, _, head_dim) = counts.shape, kv.shape
    sums = counts.new_empty(num_slots, num_heads, 3, num_clusters, head_dim, dtype=torch.float32)
    with torch.cuda.device_of(counts):
        _sums_kernel[num_clusters, num_slots * num_heads](
            kv_argument(kv), members, starts, counts, sums, members.shape[2], num_clusters,
            NUM_HEADS=num_heads, GROUP=num_heads // num_kv_heads, HEAD_DIM=head_dim, TILE=32,
        )  # fmt: skip
    return sums
