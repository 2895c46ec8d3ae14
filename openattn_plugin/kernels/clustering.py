"""Building the index: nearest centroids, and the sums of each cluster. Neither uses atomics, so both are repeatable."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from openattn_plugin.kernels.shapes import padded
from sparseattn_core.jit import with_fp_fusion

_TILE, _TILES = 64, 32


@with_fp_fusion
@triton.jit(do_not_specialize=["rows", "clusters"])
def _assign_kernel(
    points, centroids, labels, sums, counts, rows, clusters,
    RANK: tl.constexpr, CLUSTERS: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Bound by the comparisons. A program labels 2,048 points of one head, and sums them by a one-hot product."""
    part, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    cluster, coordinate = tl.arange(0, CLUSTERS), tl.arange(0, RANK)
    places = cluster[:, None] * RANK + coordinate[None, :]
    own = tl.load(centroids + head * clusters * RANK + places, cluster[:, None] < clusters, other=0.0)
    bias = tl.where(cluster < clusters, -0.5 * tl.sum(own * own, 1), float("-inf"))
    point_sums, sizes = tl.zeros([CLUSTERS, RANK], tl.float32), tl.zeros([CLUSTERS], tl.float32)
    for start in range(part * TILES * TILE, tl.minimum((part + 1) * TILES * TILE, rows), TILE):
        row = start + tl.arange(0, TILE)
        x = tl.load(points + (head * rows + row[:, None]) * RANK + coordinate[None, :], row[:, None] < rows, other=0.0)
        closeness = tl.dot(own, x.T, input_precision="tf32x3") + bias[:, None]
        label = tl.min(tl.where(closeness == tl.max(closeness, 0)[None, :], cluster[:, None], clusters - 1), 0)
        tl.store(labels + head * rows + row, label, row < rows)
        one_hot = ((cluster[:, None] == label[None, :]) & (row[None, :] < rows)).to(tl.float32)
        point_sums = tl.dot(one_hot, x, point_sums)
        sizes += tl.sum(one_hot, 1)
    part_start = (head * tl.num_programs(0) + part) * CLUSTERS
    tl.store(sums + part_start * RANK + places, point_sums)
    tl.store(counts + part_start + cluster, sizes)


def assign_triton(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (heads, rows, rank), clusters = points.shape, centroids.shape[1]
    parts, slots = triton.cdiv(rows, _TILE * _TILES), padded(clusters)
    labels = points.new_empty(heads, rows, dtype=torch.int16)
    sums, counts = points.new_empty(heads, parts, slots, rank), points.new_empty(heads, parts, slots)
    with torch.cuda.device_of(points):
        _assign_kernel[parts, heads](
            points.contiguous(), centroids.contiguous(), labels, sums, counts, rows, clusters,
            RANK=rank, CLUSTERS=slots, TILE=_TILE, TILES=_TILES, num_warps=8, num_stages=1,
        )  # fmt: skip
    return labels, sums.sum(1)[:, :clusters], counts.sum(1)[:, :clusters]


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters"])
def _sums_kernel(
    keys, values, members, starts, counts, sums, capacity, clusters,
    GROUP: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Bound by gathering the rows. A program walks the member list of one cluster of one query head."""
    cluster, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    own_members = members + head * capacity + tl.load(starts + head * clusters + cluster)
    count, coordinate = tl.load(counts + head * clusters + cluster), tl.arange(0, SIZE)
    key_sums, square_sums = tl.zeros([TILE, SIZE], tl.float32), tl.zeros([TILE, SIZE], tl.float32)
    value_sums = tl.zeros([TILE, SIZE], tl.float32)
    for start in range(0, count, TILE):
        slot = start + tl.arange(0, TILE)[:, None]
        places = (head // GROUP * capacity + tl.load(own_members + slot, slot < count)) * SIZE + coordinate[None, :]
        k = tl.load(keys + places, slot < count, other=0.0).to(tl.float32)
        key_sums += k
        square_sums += k * k
        value_sums += tl.load(values + places, slot < count, other=0.0).to(tl.float32)
    own_sums = sums + (head * 3 * clusters + cluster) * SIZE + coordinate
    tl.store(own_sums, tl.sum(key_sums, 0))
    tl.store(own_sums + clusters * SIZE, tl.sum(square_sums, 0))
    tl.store(own_sums + 2 * clusters * SIZE, tl.sum(value_sums, 0))


def cluster_sums_triton(keys: Tensor, values: Tensor, members: Tensor, starts: Tensor, counts: Tensor) -> Tensor:
    """For `members` (batch, heads, capacity), with no spare slots."""
    (batch, heads, clusters), (_, kv_heads, capacity, size) = counts.shape, keys.shape
    sums = keys.new_empty(batch, heads, 3, clusters, size, dtype=torch.float32)
    with torch.cuda.device_of(keys):
        _sums_kernel[clusters, batch * heads](
            keys, values, members, starts, counts, sums, capacity, clusters,
            GROUP=heads // kv_heads, SIZE=size, TILE=32,
        )  # fmt: skip
    return sums
