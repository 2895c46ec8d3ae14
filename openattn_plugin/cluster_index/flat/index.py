"""Building the flat search's tables, adding tokens to them, and running a step on either back end."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin.cluster_index.base import SPARE_STEPS, NewToken
from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.flat.attention import attend_torch
from openattn_plugin.cluster_index.flat.codebook import FlatCodebook
from openattn_plugin.cluster_index.flat.selection import select_torch
from openattn_plugin.cluster_index.flat.tables import FlatTables
from openattn_plugin.cluster_index.kmeans import assign, group_members
from openattn_plugin.cluster_index.per_sequence import persistent_tensors
from openattn_plugin.cluster_index.usage import HeadShape
from openattn_plugin.kernels.kv_view import KVView
from openattn_plugin.settings import Settings
from sparseattn_core.precision import at_least_float32


class FlatIndex(FlatTables):
    @classmethod
    def build(cls, codebook: FlatCodebook, kv: KVView, batch: DecodeBatch) -> Self:
        assert kv.block_table is None
        with persistent_tensors(kv.keys.device):
            num_slots, num_heads, num_clusters, _ = codebook.centroids.shape
            fields, member_positions = cls._divide(kv, batch, [layout.top for layout in batch.layouts])
            codes = kv.keys.new_zeros(*kv.shape[:3], codebook.basis.shape[-1], dtype=torch.int8)
            labels = kv.keys.new_full((num_slots, num_heads, kv.shape[2]), -1, dtype=torch.int16)
            for slot, (layout, positions) in enumerate(zip(batch.layouts, member_positions, strict=True)):
                if len(positions):
                    keys = at_least_float32(kv.read(kv.keys, slot, positions))
                    centroids = codebook.centroids[slot, :, : max(layout.num_clusters, 1)]
                    labels[slot, :, positions] = assign(codebook.points(slot, keys), centroids, batch.backend)[
                        0
                    ].short()
                    codes[slot, :, positions] = codebook.codes(slot, keys)
            members, starts, counts, sums = group_members(kv, batch, labels, num_clusters)
            lists: dict[str, Any] = {"codes": codes, "labels": labels, "members": members, "starts": starts}
            return cls(**fields, **lists, codebook=codebook, counts=counts, sums=sums)

    def _make_room(self, growth: int, batch: DecodeBatch) -> int:
        """The member lists move apart. A step adds at most one token to a list."""
        if growth:
            self.codes, self.labels = F.pad(self.codes, (0, 0, 0, growth)), F.pad(self.labels, (0, growth), value=-1)
        spans = self.counts + SPARE_STEPS
        starts = spans.cumsum(-1, dtype=torch.int32) - spans
        list_len = max(self.seq_lens) + spans.shape[-1] * SPARE_STEPS
        if batch.backend == "triton":
            from openattn_plugin.kernels.flat.join import move_members_triton

            self.members = move_members_triton(self.members, self.starts, self.counts, starts, list_len)
        else:
            item = torch.arange(list_len, dtype=torch.int32, device=starts.device)
            clusters = torch.searchsorted(starts, item.repeat(*starts.shape[:2], 1), right=True).sub_(1)
            sources = (self.starts - starts).long().gather(-1, clusters).add_(item)
            self.members = self.members.gather(-1, sources.clamp_(max=self.members.shape[-1] - 1))
        self.starts = starts
        return SPARE_STEPS

    def _join_torch(self, joins: Tensor, position: Tensor, k: Tensor, v: Tensor) -> None:
        (batch_size, num_heads, num_clusters), codebook = self.counts.shape, self.codebook
        slots = torch.arange(batch_size, device=k.device)
        self.codes[slots, :, position] = codebook.codes(slice(None), k[:, :, None])[:, :, 0]

        k, v = (x.repeat_interleave(num_heads // x.shape[1], dim=1) for x in (k, v))
        point = k[:, :, None] @ codebook.projection - codebook.centre[:, :, None]
        is_unused = torch.arange(num_clusters, device=k.device) >= self.layouts[:, 1, None, None].clamp(min=1)
        label = (codebook.centroids - point).square().sum(-1).masked_fill(is_unused, torch.inf).argmin(-1, keepdim=True)
        self.labels[slots, :, position] = label[..., 0].where(joins[:, None], -1).short()
        item = (self.starts + self.counts).gather(-1, label).long()
        self.members.scatter_(-1, item, position.int()[:, None, None].expand_as(item))
        self._add_to_clusters(label, joins, k, v)

    def kernel_tensors(self) -> Any:
        from openattn_plugin.kernels.flat.shapes import IndexTensors

        held = vars(self) | vars(self.codebook)
        return IndexTensors(*(held[name] for name in IndexTensors._fields))

    def _join_triton(self, kv: KVView, batch: DecodeBatch, steps: int) -> None:
        for lag in reversed(range(steps)):
            self._launch_join(kv, batch, lag)

    def _launch_join(self, kv: KVView, batch: DecodeBatch, lag: int) -> None:
        from openattn_plugin.kernels.flat.join import join_triton

        join_triton(self.kernel_tensors(), kv, batch.seq_lens, batch.valid_mask, lag)

    def _attend_torch(self, q: Tensor, kv: KVView, batch: DecodeBatch, usage: Tensor, slots: Tensor | None) -> Tensor:
        assert slots is None
        return attend_torch(q, self, kv, select_torch(q, self, kv, batch, usage), batch.settings.proxies)

    def _attend_triton(
        self, q: Tensor, scale: float, kv: KVView, batch: DecodeBatch, usage: Tensor, slots: Tensor | None
    ) -> Tensor:
        assert slots is None
        return self.run_kernels(q, scale, kv, batch, usage)[0]

    def launch_step(
        self, q: Tensor, new_token: NewToken, scale: float, kv: KVView, batch: DecodeBatch, usage: Tensor
    ) -> Tensor:
        from openattn_plugin.kernels.flat.join import append_triton

        append_triton(kv, new_token, batch.seq_lens)
        out = self.run_kernels(q, scale, kv, batch, usage)[0]
        self._launch_join(kv, batch, lag=-1)
        return out

    def run_kernels(self, q: Tensor, scale: float, kv: KVView, batch: DecodeBatch, usage: Tensor) -> Any:
        """The output, and what was chosen."""
        from openattn_plugin.kernels.flat.step import step_triton

        options: Any = {"max_chosen": self.max_chosen, "max_recent": self.max_recent, "proxies": batch.settings.proxies}
        return step_triton(q, scale, self.kernel_tensors(), kv, batch.seq_lens, batch.valid_mask, usage, **options)

    @staticmethod
    def moved_bytes(usage: list[float], heads: HeadShape, settings: Settings) -> float:
        """A token that two query heads choose counts twice."""
        exact, clusters, opened, scanned, once = usage
        cluster_rank, code_rank = min(settings.cluster_rank, heads.head_dim), min(settings.code_rank, heads.head_dim)
        return heads.group * (
            scanned * (code_rank / heads.group + 2)  # A code, and the score that is written.
            + opened * (4 + 2)  # A position and a score.
            + exact * (heads.token_bytes + 16)  # With its position, its cluster and its logit, twice.
            + clusters
            * 4
            * ((2 + settings.proxies) * heads.head_dim + cluster_rank + 8)  # Sums, centroid, counts, quota.
            + once * 4 * heads.head_dim * (cluster_rank + code_rank / heads.group)  # The projection and the basis.
        )
