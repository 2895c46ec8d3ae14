"""Labels, codes and member lists, with keys and codes in position order."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin.ops.clustering import assign, group_members
from openattn_plugin.ops.flat.attention import attend_torch
from openattn_plugin.ops.flat.selection import select_torch
from openattn_plugin.ops.index import SPARE_STEPS, Index, Rows
from openattn_plugin.ops.layout import Layout
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.state import lasting, wide
from openattn_plugin.ops.usage import Heads
from sparseattn_core.backends import Backend


@dataclass(kw_only=True)
class FlatIndex(Index):
    """Its own number in `layouts` is the top rows, and in the usage the rows scanned."""

    codes: Tensor  # int8 (batch, KV heads, capacity, code rank)
    labels: Tensor  # int16 (batch, heads, capacity): a cluster, or -1.
    members: Tensor  # int32 (batch, heads, slots): each cluster's positions, ascending, from its start.
    starts: Tensor  # int32 (batch, heads, clusters)

    @classmethod
    def build(cls, rows: Rows, layouts: tuple[Layout, ...], backend: Backend) -> Self:
        storage, is_real, codebook = rows
        with lasting(is_real.device):
            batch, heads, clusters, _ = codebook.centroids.shape
            fields, positions = cls._divide(rows, layouts, [layout.top for layout in layouts])
            codes = is_real.new_zeros(*storage.keys.shape[:3], codebook.basis.shape[-1], dtype=torch.int8)
            labels = is_real.new_full((batch, heads, storage.capacity), -1, dtype=torch.int16)
            for sequence, (layout, own) in enumerate(zip(layouts, positions, strict=True)):
                if len(own):
                    keys = wide(storage.keys[sequence, :, own])
                    centroids = codebook.centroids[sequence, :, : max(layout.clusters, 1)]
                    labels[sequence, :, own] = assign(codebook.points(sequence, keys), centroids, backend)[0].short()
                    codes[sequence, :, own] = codebook.codes(sequence, keys)
            members, starts, counts, sums = group_members(storage, labels, clusters, backend)
            return cls(**fields, counts=counts, sums=sums, codes=codes, labels=labels, members=members, starts=starts)

    def _make_room(self, growth: int, backend: Backend) -> int:
        """The member lists move apart. A step adds at most one row to a list."""
        if growth:
            self.codes, self.labels = F.pad(self.codes, (0, 0, 0, growth)), F.pad(self.labels, (0, growth), value=-1)
        spans = self.counts + SPARE_STEPS
        starts = spans.cumsum(-1, dtype=torch.int32) - spans
        slots = self.length + spans.shape[-1] * SPARE_STEPS
        if backend == "triton":
            from openattn_plugin.kernels.flat.join import move_members_triton

            self.members = move_members_triton(self, starts, slots)
        else:
            slot = torch.arange(slots, dtype=torch.int32, device=starts.device)
            owners = torch.searchsorted(starts, slot.repeat(*starts.shape[:2], 1), right=True).sub_(1)
            sources = (self.starts - starts).long().gather(-1, owners).add_(slot)
            self.members = self.members.gather(-1, sources.clamp_(max=self.members.shape[-1] - 1))
        self.starts = starts
        return SPARE_STEPS

    def _join_torch(self, rows: Rows, joins: Tensor, position: Tensor, k: Tensor, v: Tensor) -> None:
        (batch, heads, clusters), codebook = self.counts.shape, rows.codebook
        sequences = torch.arange(batch, device=k.device)
        self.codes[sequences, :, position] = codebook.codes(slice(None), k[:, :, None])[:, :, 0]

        k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
        point = k[:, :, None] @ codebook.projection - codebook.centre[:, :, None]
        is_unused = torch.arange(clusters, device=k.device) >= self.layouts[:, 1, None, None].clamp(min=1)
        label = (codebook.centroids - point).square().sum(-1).masked_fill(is_unused, torch.inf).argmin(-1, keepdim=True)
        self.labels[sequences, :, position] = label[..., 0].where(joins[:, None], -1).short()
        slot = (self.starts + self.counts).gather(-1, label).long()
        self.members.scatter_(-1, slot, position.int()[:, None, None].expand_as(slot))
        self._add_to_clusters(label, joins, k, v)

    def _join_triton(self, rows: Rows, lag: int) -> None:
        from openattn_plugin.kernels.flat.join import join_triton

        join_triton(*rows, self, lag)

    def _attend_torch(self, q: Tensor, rows: Rows, usage: Tensor, settings: Settings) -> Tensor:
        return attend_torch(q, rows.storage, self, select_torch(q, rows, self, usage), settings.proxies)

    def _attend_triton(self, q: Tensor, scale: float, rows: Rows, usage: Tensor, settings: Settings) -> Tensor:
        from openattn_plugin.kernels.flat.step import step_triton

        return step_triton(q, scale, *rows, self, usage, settings.proxies)[0]

    @staticmethod
    def moved_bytes(terms: list[float], heads: Heads, settings: Settings) -> float:
        """A row that two query heads choose counts twice."""
        exact, clusters, opened, scanned, once = terms
        cluster_rank, code_rank = min(settings.cluster_rank, heads.size), min(settings.code_rank, heads.size)
        return heads.group * (
            scanned * (code_rank / heads.group + 2)  # A code, and the score that is written.
            + opened * (4 + 2)  # A position and a score.
            + exact * (heads.row_bytes + 16)  # With its position, its owner and its logit, twice.
            + clusters * 4 * ((2 + settings.proxies) * heads.size + cluster_rank + 8)  # Sums, centroid, counts, quota.
            + once * 4 * heads.size * (cluster_rank + code_rank / heads.group)  # The projection and the basis.
        )
