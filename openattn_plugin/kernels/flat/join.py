"""The index's upkeep: an aged row joins its nearest cluster, and now and then the member lists move apart."""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from openattn_plugin.kernels import constants
from openattn_plugin.kernels.flat.shapes import CLUSTER_RANK, CODE_RANK
from openattn_plugin.kernels.shapes import load_layout, padded
from sparseattn_core.jit import with_fp_fusion

if TYPE_CHECKING:
    from openattn_plugin.ops.flat.codebook import FlatCodebook
    from openattn_plugin.ops.flat.index import FlatIndex
    from openattn_plugin.ops.storage import Storage

_CODE_LIMIT = tl.constexpr(constants.FLAT_CODE_LIMIT)


@triton.jit
def project(vector, matrices, which, SIZE: tl.constexpr, RANK: tl.constexpr):
    places = (which * SIZE + tl.arange(0, SIZE)[:, None]) * RANK + tl.arange(0, RANK)[None, :]
    return tl.sum(vector[:, None] * tl.load(matrices + places), 0)


@with_fp_fusion
@triton.jit(do_not_specialize=["lag", "clusters", "slots"])
def _join_kernel(
    keys, values, length, is_real, layouts, projection, centre, centroids, basis, code_offset, code_step,
    codes, labels, members, starts, counts, sums, lag, capacity, real_stride, clusters, slots,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, CLUSTERS: tl.constexpr,
):  # fmt: skip
    """Bound by latency. A program does one head, which no other one touches."""
    head = tl.program_id(0).to(tl.int64)
    sequence, kv_head = head // HEADS, head // GROUP
    _, own_clusters, _, recent, first_member = load_layout(layouts, sequence)
    position = tl.load(length) - 1 - lag - recent
    if tl.load(is_real + sequence * real_stride + position, position >= first_member, other=0) != 0:
        row, coordinate = kv_head * capacity + position, tl.arange(0, SIZE)
        k = tl.load(keys + row * SIZE + coordinate).to(tl.float32)
        v = tl.load(values + row * SIZE + coordinate).to(tl.float32)

        axis, cluster = tl.arange(0, CLUSTER_RANK), tl.arange(0, CLUSTERS)
        is_used = cluster < tl.maximum(own_clusters, 1)
        point = project(k, projection, head, SIZE, CLUSTER_RANK) - tl.load(centre + head * CLUSTER_RANK + axis)
        places = (head * clusters + cluster[:, None]) * CLUSTER_RANK + axis[None, :]
        gaps = tl.load(centroids + places, is_used[:, None], other=0.0) - point[None, :]
        distances = tl.where(is_used, tl.sum(gaps * gaps, 1), float("inf"))
        label = tl.min(tl.where(distances == tl.min(distances, 0), cluster, clusters - 1), 0)

        count = tl.load(counts + head * clusters + label)
        tl.store(members + head * slots + tl.load(starts + head * clusters + label) + count, position)
        tl.store(counts + head * clusters + label, count + 1)
        tl.store(labels + head * capacity + position, label)
        own_sums = sums + (head * 3 * clusters + label) * SIZE + coordinate
        tl.store(own_sums, tl.load(own_sums) + k)
        tl.store(own_sums + clusters * SIZE, tl.load(own_sums + clusters * SIZE) + k * k)
        tl.store(own_sums + 2 * clusters * SIZE, tl.load(own_sums + 2 * clusters * SIZE) + v)

        if head % GROUP == 0:
            digit = tl.arange(0, CODE_RANK)
            offset = tl.load(code_offset + kv_head * CODE_RANK + digit)
            step = tl.load(code_step + kv_head * CODE_RANK + digit)
            code = tl.floor((project(k, basis, kv_head, SIZE, CODE_RANK) - offset) / step + 0.5)
            tl.store(codes + row * CODE_RANK + digit, tl.minimum(tl.maximum(code, -_CODE_LIMIT), _CODE_LIMIT))


def join_triton(storage: "Storage", is_real: Tensor, codebook: "FlatCodebook", index: "FlatIndex", lag: int) -> None:
    (batch, heads, clusters), (_, kv_heads, capacity, size) = index.counts.shape, storage.keys.shape
    with torch.cuda.device_of(is_real):
        _join_kernel[(batch * heads,)](
            storage.keys, storage.values, storage.device_length, is_real, index.layouts,
            codebook.projection, codebook.centre, codebook.centroids,
            codebook.basis, codebook.code_offset, codebook.code_step,
            index.codes, index.labels, index.members, index.starts, index.counts, index.sums,
            lag, capacity, is_real.stride(0), clusters, index.members.shape[-1],
            HEADS=heads, GROUP=heads // kv_heads, SIZE=size, CLUSTERS=padded(clusters),
        )  # fmt: skip


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters", "slots", "new_slots"])
def _move_kernel(members, starts, counts, moved, new_starts, clusters, slots, new_slots, TILE: tl.constexpr):
    """Bound by memory. A program copies one list."""
    head = tl.program_id(1).to(tl.int64)
    place = head * clusters + tl.program_id(0)
    members, moved = (
        members + head * slots + tl.load(starts + place),
        moved + head * new_slots + tl.load(new_starts + place),
    )
    count = tl.load(counts + place)
    for start in range(0, count, TILE):
        slot = start + tl.arange(0, TILE)
        tl.store(moved + slot, tl.load(members + slot, slot < count), slot < count)


def move_members_triton(index: "FlatIndex", starts: Tensor, slots: int) -> Tensor:
    batch, heads, clusters = index.counts.shape
    moved = index.members.new_empty(batch, heads, slots)
    with torch.cuda.device_of(moved):
        _move_kernel[clusters, batch * heads](
            index.members,
            index.starts,
            index.counts,
            moved,
            starts,
            clusters,
            index.members.shape[-1],
            slots,
            TILE=1024,
        )
    return moved
