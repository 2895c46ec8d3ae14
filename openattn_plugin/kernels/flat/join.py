"""The index's upkeep: a token that is no longer recent joins its nearest cluster, and member lists move apart."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from openattn_plugin.kernels import constants
from openattn_plugin.kernels.addressing import kv_argument, load_layout, padded, store_token
from openattn_plugin.kernels.flat.shapes import CLUSTER_RANK, CODE_RANK, IndexTensors
from openattn_plugin.kernels.kv_view import KVView
from sparseattn_core.jit import with_fp_fusion

_CODE_LIMIT = tl.constexpr(constants.FLAT_CODE_LIMIT)


@triton.jit
def project(vector, matrices, which, HEAD_DIM: tl.constexpr, RANK: tl.constexpr):
    places = (which * HEAD_DIM + tl.arange(0, HEAD_DIM)[:, None]) * RANK + tl.arange(0, RANK)[None, :]
    return tl.sum(vector[:, None] * tl.load(matrices + places), 0)


@with_fp_fusion
@triton.jit(do_not_specialize=["lag", "clusters", "list_len"])
def _join_kernel(
    keys, values, seq_lens, valid_mask, layouts, projection, centre, centroids, basis, code_offset, code_step,
    codes, labels, members, starts, counts, sums, lag, capacity, mask_stride, clusters, list_len,
    NUM_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, CLUSTERS: tl.constexpr,
):  # fmt: skip
    """Bound by latency. A program does one head, which no other one touches."""
    head = tl.program_id(0).to(tl.int64)
    sequence, kv_head = head // NUM_HEADS, head // GROUP
    _, used_clusters, _, recent, first_member = load_layout(layouts, sequence)
    position = tl.load(seq_lens + sequence) - 1 - lag - recent
    if tl.load(valid_mask + sequence * mask_stride + position, position >= first_member, other=0) != 0:
        token, coordinate = kv_head * capacity + position, tl.arange(0, HEAD_DIM)
        k = tl.load(keys + token * HEAD_DIM + coordinate).to(tl.float32)
        v = tl.load(values + token * HEAD_DIM + coordinate).to(tl.float32)

        axis, cluster = tl.arange(0, CLUSTER_RANK), tl.arange(0, CLUSTERS)
        is_used = cluster < tl.maximum(used_clusters, 1)
        point = project(k, projection, head, HEAD_DIM, CLUSTER_RANK) - tl.load(centre + head * CLUSTER_RANK + axis)
        places = (head * clusters + cluster[:, None]) * CLUSTER_RANK + axis[None, :]
        gaps = tl.load(centroids + places, is_used[:, None], other=0.0) - point[None, :]
        distances = tl.where(is_used, tl.sum(gaps * gaps, 1), float("inf"))
        label = tl.min(tl.where(distances == tl.min(distances, 0), cluster, clusters - 1), 0)

        count = tl.load(counts + head * clusters + label)
        tl.store(members + head * list_len + tl.load(starts + head * clusters + label) + count, position)
        tl.store(counts + head * clusters + label, count + 1)
        tl.store(labels + head * capacity + position, label)
        cluster_sums = sums + (head * 3 * clusters + label) * HEAD_DIM + coordinate
        tl.store(cluster_sums, tl.load(cluster_sums) + k)
        tl.store(cluster_sums + clusters * HEAD_DIM, tl.load(cluster_sums + clusters * HEAD_DIM) + k * k)
        tl.store(cluster_sums + 2 * clusters * HEAD_DIM, tl.load(cluster_sums + 2 * clusters * HEAD_DIM) + v)

        if head % GROUP == 0:
            code_axis = tl.arange(0, CODE_RANK)
            offset = tl.load(code_offset + kv_head * CODE_RANK + code_axis)
            code_scale = tl.load(code_step + kv_head * CODE_RANK + code_axis)
            code = tl.floor((project(k, basis, kv_head, HEAD_DIM, CODE_RANK) - offset) / code_scale + 0.5)
            tl.store(codes + token * CODE_RANK + code_axis, tl.minimum(tl.maximum(code, -_CODE_LIMIT), _CODE_LIMIT))


def join_triton(index: IndexTensors, kv: KVView, seq_lens: Tensor, valid_mask: Tensor, lag: int) -> None:
    """In every sequence, for the token that left the recent ones `lag` steps ago."""
    (batch_size, num_heads, clusters), (_, num_kv_heads, capacity, head_dim) = index.counts.shape, kv.shape
    with torch.cuda.device_of(valid_mask):
        _join_kernel[(batch_size * num_heads,)](
            kv.keys, kv.values, seq_lens, valid_mask, index.layouts,
            index.projection, index.centre, index.centroids, index.basis, index.code_offset, index.code_step,
            index.codes, index.labels, index.members, index.starts, index.counts, index.sums,
            lag, capacity, valid_mask.stride(0), clusters, index.members.shape[-1],
            NUM_HEADS=num_heads, GROUP=num_heads // num_kv_heads, HEAD_DIM=head_dim, CLUSTERS=padded(clusters),
        )  # fmt: skip


@with_fp_fusion
@triton.jit
def _append_kernel(kv, new_keys, new_values, seq_lens, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr):
    head = tl.program_id(0).to(tl.int64)
    position, new = tl.load(seq_lens + head // KV_HEADS) - 1, head * HEAD_DIM
    store_token(kv, head // KV_HEADS, head % KV_HEADS, position, new_keys + new, new_values + new, HEAD_DIM)


def append_triton(kv: KVView, new_token: tuple[Tensor, Tensor], seq_lens: Tensor) -> None:
    """Store a key and a value (batch, KV heads, head dim) as each sequence's last token."""
    batch_size, num_kv_heads, head_dim = new_token[0].shape
    _append_kernel[(batch_size * num_kv_heads,)](
        kv_argument(kv), *new_token, seq_lens, KV_HEADS=num_kv_heads, HEAD_DIM=head_dim, num_warps=1
    )


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters", "list_len", "new_list_len"])
def _move_kernel(members, starts, counts, moved, new_starts, clusters, list_len, new_list_len, TILE: tl.constexpr):
    """Bound by memory. A program copies one list."""
    head = tl.program_id(1).to(tl.int64)
    place = head * clusters + tl.program_id(0)
    members, moved = (
        members + head * list_len + tl.load(starts + place),
        moved + head * new_list_len + tl.load(new_starts + place),
    )
    count = tl.load(counts + place)
    for start in range(0, count, TILE):
        item = start + tl.arange(0, TILE)
        tl.store(moved + item, tl.load(members + item, item < count), item < count)


def move_members_triton(members: Tensor, starts: Tensor, counts: Tensor, new_starts: Tensor, list_len: int) -> Tensor:
    batch_size, num_heads, clusters = counts.shape
    moved = members.new_empty(batch_size, num_heads, list_len)
    with torch.cuda.device_of(moved):
        _move_kernel[clusters, batch_size * num_heads](
            members, starts, counts, moved, new_starts, clusters, members.shape[-1], list_len, TILE=1024
        )
    return moved
