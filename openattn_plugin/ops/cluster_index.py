"""The part of the index that follows from a codebook: labels, codes, member lists and sums.

Sink rows, recent rows and padding belong to no cluster, so no step has to take them out of one.
"""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin.ops.clustering import assign
from openattn_plugin.ops.codebook import Codebook
from openattn_plugin.ops.layout import MILLION, Layout
from openattn_plugin.ops.state import PerSequence, lasting, wide
from openattn_plugin.ops.storage import Storage
from sparseattn_core.backends import Backend

SPARE_SLOTS = 128  # After each member list. A step adds at most one row to a list, so the host knows when to make room.


@dataclass
class ClusterIndex(PerSequence):
    layouts: Tensor  # int32 (batch, 5): millionths, clusters, top, recent, and the first position after the sink.
    sinks: Tensor  # int32 (batch, most sink rows): positions, or -1.
    codes: Tensor  # int8 (batch, KV heads, capacity, code rank)
    labels: Tensor  # int16 (batch, heads, capacity): a cluster, or -1.
    members: Tensor  # int32 (batch, heads, slots): each cluster's positions, ascending, from its start.
    starts: Tensor  # int32 (batch, heads, clusters)
    counts: Tensor  # int32 (batch, heads, clusters)
    sums: Tensor  # (batch, heads, 3, clusters, head size): of k, k² and v.
    length: int  # The storage's length when a row last joined.
    most_recent: int
    spare_slots: int = 0
    most_chosen: int = 0  # No step chooses more rows before the spare slots are used up.

    @classmethod
    def build(
        cls, storage: Storage, is_real: Tensor, codebook: Codebook, layouts: tuple[Layout, ...], backend: Backend
    ) -> Self:
        with lasting(is_real.device):
            batch, heads, clusters, _ = codebook.centroids.shape
            sinks = is_real.new_full((batch, max(1, *(layout.sink for layout in layouts))), -1, dtype=torch.int32)
            codes = is_real.new_zeros(*storage.keys.shape[:3], codebook.basis.shape[-1], dtype=torch.int8)
            labels = is_real.new_full((batch, heads, storage.capacity), -1, dtype=torch.int16)
            for sequence, layout in enumerate(layouts):
                real = is_real[sequence, : max(storage.length - layout.recent, 0)].nonzero()[:, 0]
                sinks[sequence, : min(layout.sink, len(real))] = real[: layout.sink]
                if len(rows := real[layout.sink :]):
                    keys = wide(storage.keys[sequence, :, rows])
                    centroids = codebook.centroids[sequence, :, : max(layout.clusters, 1)]
                    labels[sequence, :, rows] = assign(codebook.points(sequence, keys), centroids, backend)[0].short()
                    codes[sequence, :, rows] = codebook.codes(sequence, keys)

            ranked, order = labels.sort(stable=True)
            edges = torch.arange(clusters + 1, dtype=torch.int16, device=labels.device).repeat(batch, heads, 1)
            bounds = torch.searchsorted(ranked, edges, out_int32=True)
            members, starts, counts = order.int(), bounds[..., :-1].contiguous(), bounds.diff()
            if backend == "triton":
                from openattn_plugin.kernels.clustering import cluster_sums_triton

                sums = cluster_sums_triton(storage.keys, storage.values, members, starts, counts)
            else:
                sums = _cluster_sums(*storage.in_use(), labels, clusters)
            table = torch.cat([sinks.new_tensor([layout[:4] for layout in layouts]), sinks.amax(1, True) + 1], dim=1)
            most_recent = max(layout.recent for layout in layouts)
            return cls(table, sinks, codes, labels, members, starts, counts, sums, storage.length, most_recent)

    def has_room(self, storage: Storage) -> bool:
        return self.spare_slots >= max(storage.length - self.length, 1) and self.labels.shape[-1] == storage.capacity

    def make_room(self, capacity: int, layouts: tuple[Layout, ...], real_rows: list[int], backend: Backend) -> None:
        """Follow the storage to its capacity, and move the member lists apart, so that each has its spare slots."""
        with lasting(self.counts.device):
            if growth := capacity - self.labels.shape[-1]:
                self.codes, self.labels = (
                    F.pad(self.codes, (0, 0, 0, growth)),
                    F.pad(self.labels, (0, growth), value=-1),
                )
            spans = self.counts + SPARE_SLOTS
            starts = spans.cumsum(-1, dtype=torch.int32) - spans
            slots = self.length + spans.shape[-1] * SPARE_SLOTS
            if backend == "triton":
                from openattn_plugin.kernels.join import move_members_triton

                self.members = move_members_triton(self, starts, slots)
            else:
                self.members = _move_members(self, starts, slots)
            self.starts = starts
        self.spare_slots = SPARE_SLOTS
        pairs = zip(layouts, real_rows, strict=True)
        self.most_chosen = max((rows + SPARE_SLOTS) * layout.millionths // MILLION for layout, rows in pairs)


def _move_members(index: ClusterIndex, starts: Tensor, slots: int) -> Tensor:
    slot = torch.arange(slots, dtype=torch.int32, device=starts.device)
    owners = torch.searchsorted(starts, slot.repeat(*starts.shape[:2], 1), right=True).sub_(1)
    sources = (index.starts - starts).long().gather(-1, owners).add_(slot)
    return index.members.gather(-1, sources.clamp_(max=index.members.shape[-1] - 1))


def _cluster_sums(keys: Tensor, values: Tensor, labels: Tensor, clusters: int) -> Tensor:
    batch, kv_heads, length, size = keys.shape
    group = labels.shape[1] // kv_heads
    sums = wide(keys.new_zeros(batch, kv_heads * group, clusters + 1, 3 * size))  # The first takes the label -1.
    for sequence in range(batch):
        for kv_head in range(kv_heads):
            k, v = wide(keys[sequence, kv_head]), wide(values[sequence, kv_head])
            terms = torch.cat([k, k.square(), v], dim=-1)
            for head in range(kv_head * group, (kv_head + 1) * group):
                sums[sequence, head].index_add_(0, labels[sequence, head, :length].long() + 1, terms)
    return sums[:, :, 1:].unflatten(-1, (3, size)).transpose(2, 3).contiguous()


def join_torch(storage: Storage, is_real: Tensor, codebook: Codebook, index: ClusterIndex, lag: int) -> None:
    """The row that left the recent rows `lag` steps ago joins its nearest cluster."""
    batch, heads, clusters = index.counts.shape
    _, own_clusters, _, recent, first_member = index.layouts.unbind(1)
    sequences = torch.arange(batch, device=is_real.device)
    position = storage.device_length - 1 - lag - recent
    joins = (position >= first_member) & is_real[sequences, position.clamp(min=0)]
    position = position.clamp(min=0)
    k, v = (wide(x[sequences, :, position]).where(joins[:, None, None], 0) for x in (storage.keys, storage.values))
    index.codes[sequences, :, position] = codebook.codes(slice(None), k[:, :, None])[:, :, 0]

    k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    point = k[:, :, None] @ codebook.projection - codebook.centre[:, :, None]
    is_unused = torch.arange(clusters, device=k.device) >= own_clusters.clamp(min=1)[:, None, None]
    label = (codebook.centroids - point).square().sum(-1).masked_fill(is_unused, torch.inf).argmin(-1, keepdim=True)
    index.labels[sequences, :, position] = label[..., 0].where(joins[:, None], -1).short()
    slot = (index.starts + index.counts).gather(-1, label).long()
    index.members.scatter_(-1, slot, position.int()[:, None, None].expand_as(slot))
    index.counts.scatter_add_(-1, label, joins.int()[:, None, None].expand_as(label))
    terms = torch.stack([k, k.square(), v], dim=2)[:, :, :, None]
    index.sums.scatter_add_(3, label[..., None, None].expand_as(terms), terms)
