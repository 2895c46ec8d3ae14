"""Building the two-level search's tables, adding tokens to them, and running a step on either back end."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin.cluster_index.base import NewToken
from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.kmeans import group_members
from openattn_plugin.cluster_index.per_sequence import persistent_tensors
from openattn_plugin.cluster_index.two_level.attention import attend_torch
from openattn_plugin.cluster_index.two_level.building import encode_pages, fit_covariances, label_members, place_members
from openattn_plugin.cluster_index.two_level.codebook import TwoLevelCodebook, encode
from openattn_plugin.cluster_index.two_level.pages import count_splits, page_records, place_in_page
from openattn_plugin.cluster_index.two_level.segments import Segments, lens_at_fit
from openattn_plugin.cluster_index.two_level.tables import TwoLevelTables
from openattn_plugin.cluster_index.usage import HeadShape
from openattn_plugin.kernels.constants import PAGE_SIZE
from openattn_plugin.kernels.kv_view import KVView
from openattn_plugin.settings import Settings


class TwoLevelIndex(TwoLevelTables):
    most_lag = 512

    @classmethod
    def build(cls, codebook: TwoLevelCodebook, kv: KVView, batch: DecodeBatch) -> Self:
        num_splits = list(map(count_splits, batch.layouts))
        with persistent_tensors(kv.keys.device):
            fields, members = cls._divide(kv, batch, num_splits)
            labels, centres, used_clusters = label_members(codebook, kv, batch, members)
            order, starts, counts, sums = group_members(kv, batch, labels, centres.shape[2])
            num_pages = (kv.shape[2] // PAGE_SIZE + centres.shape[2]) // 8 * 8 + 8  # Eights keep the scores aligned.
            records, first_pages = page_records(counts, num_pages)
            positions = place_members(order, starts, records, first_pages)
            codes, code_scales = encode_pages(kv, positions, records, centres, codebook.weights, batch.backend)
            summaries = torch.cat([centres[:, :, None], _summarise(sums, counts).to(centres.dtype)], dim=2)
            covariances, covariance_scales = fit_covariances(kv, batch, members, labels, summaries)
            return cls(
                **fields,
                codebook=codebook,
                counts=counts,
                sums=sums,
                summaries=summaries,
                covariances=covariances,
                covariance_scales=covariance_scales,
                codes=codes,
                code_scales=code_scales,
                positions=positions,
                first_pages=first_pages,
                used_clusters=counts.new_tensor(used_clusters)[:, None, None].repeat(1, counts.shape[1], 1),
                segments=counts.new_tensor(list(map(Segments.of, batch.layouts))),
                max_splits=max(num_splits),
                fitted_lens=tuple(lens_at_fit(batch, *x) for x in enumerate(members)),
            )

    def put(self, slot: int, single: Self) -> None:
        super().put(slot, single)
        self.max_splits = max(self.max_splits, single.max_splits)
        self.fitted_lens = (*self.fitted_lens[:slot], *single.fitted_lens, *self.fitted_lens[slot + 1 :])

    def rewind(self, seq_lens: tuple[int, ...]) -> bool:
        pairs = zip(self.fitted_lens, seq_lens, strict=True)
        lens = tuple(x[0] for x, seq_len in pairs if x and x[1] <= seq_len < x[0] + self.most_lag)
        if len(lens) == len(seq_lens) and lens != self.seq_lens:
            with persistent_tensors(self.counts.device):
                num_fitted = self.layouts[:, 1, None, None]
                is_segment = torch.arange(self.counts.shape[-1], device=num_fitted.device) >= num_fitted
                self.counts.masked_fill_(is_segment, 0)
                for table in (self.sums, self.summaries[:, :, 1:]):
                    table.masked_fill_(is_segment[:, None, ..., None], 0)
                torch.add(num_fitted.expand_as(self.used_clusters), 1, out=self.used_clusters)
            self.seq_lens, self.spare_steps = lens, 0
        return len(lens) == len(seq_lens)

    def _make_room(self, growth: int, batch: DecodeBatch) -> int:
        if growth:
            cells = -(-growth // (8 * PAGE_SIZE)) * 8 * PAGE_SIZE
            self.codes = F.pad(self.codes, (0, 0, 0, cells))
            self.code_scales, self.positions = F.pad(self.code_scales, (0, cells)), F.pad(self.positions, (0, cells))
        return self.capacity + growth + 1 - min(self.seq_lens)

    def _join_torch(self, joins: Tensor, position: Tensor, k: Tensor, v: Tensor) -> None:
        label = (self.used_clusters.long() - 1).clamp(min=0)
        vector = label[..., None, None].expand(-1, -1, 1, 1, k.shape[-1])
        centre = self.summaries.gather(3, vector)
        code, code_scale = encode(k[:, :, None], centre[:, :, 0], self.codebook.weights)

        rank, joining = self.counts.gather(-1, label).long(), joins[:, None, None]
        page = self.first_pages.gather(-1, label) + rank // PAGE_SIZE
        cell = page.where(joining, self.num_pages - 1) * PAGE_SIZE + place_in_page(rank, label)
        self.codes.scatter_(2, cell[..., None].expand_as(code), code)
        self.code_scales.scatter_(2, cell, code_scale)
        self.positions.scatter_(2, cell, position.int()[:, None, None].expand_as(cell))

        self._add_to_clusters(label, joins, k, v)
        count = self.counts.gather(-1, label)
        summary = _summarise(self.sums.gather(3, vector.expand(-1, -1, 3, -1, -1)), count).to(centre.dtype)
        self.summaries[:, :, 1:].scatter_(3, vector.expand_as(summary), summary)

        segment_len, max_clusters = self.segments.T[..., None, None]
        is_full = (count >= segment_len) & (self.used_clusters < max_clusters)
        is_next = is_full[..., None, None]
        self.summaries[:, :, :1].scatter_(3, vector + is_next, summary[:, :, :1].where(is_next, centre))
        first_page = (page + 1).int().where(is_full, self.first_pages.gather(-1, label))
        self.first_pages.scatter_(-1, label + is_full, first_page)
        self.used_clusters += is_full

    def kernel_tensors(self) -> Any:
        from openattn_plugin.kernels.two_level.records import IndexTensors

        held = vars(self) | {"weights": self.codebook.weights}
        return IndexTensors(*(held[name] for name in IndexTensors._fields))

    def _join_triton(self, kv: KVView, batch: DecodeBatch, steps: int) -> None:
        from openattn_plugin.kernels.two_level.join import join_triton

        join_triton(self.kernel_tensors(), kv, batch.seq_lens, batch.valid_mask, steps)

    def _attend_torch(self, q: Tensor, kv: KVView, batch: DecodeBatch, usage: Tensor, slots: Tensor | None) -> Tensor:
        return attend_torch(q, self, kv, batch, usage, slots)[0]

    def _attend_triton(
        self, q: Tensor, scale: float, kv: KVView, batch: DecodeBatch, usage: Tensor, slots: Tensor | None
    ) -> Tensor:
        return self.run_kernels(q, scale, kv, batch, usage, slots=slots)[0]

    def launch_step(
        self, q: Tensor, new_token: NewToken, scale: float, kv: KVView, batch: DecodeBatch, usage: Tensor
    ) -> Tensor:
        return self.run_kernels(q, scale, kv, batch, usage, new_token=new_token)[0]

    def run_kernels(
        self, q: Tensor, scale: float, kv: KVView, batch: DecodeBatch, usage: Tensor, **options: Any
    ) -> Any:
        """The output, and what was chosen."""
        from openattn_plugin.kernels.two_level.step import step_triton

        options |= {name: getattr(batch.settings, name) for name in ("opening_sigmas", "most_opened", "proxies")}
        options |= {"max_chosen": self.max_chosen, "max_splits": self.max_splits, "least_weight": batch.least_weight}
        return step_triton(q, scale, self.kernel_tensors(), kv, batch.seq_lens, batch.valid_mask, usage, **options)

    @staticmethod
    def moved_bytes(usage: list[float], heads: HeadShape, settings: Settings) -> float:
        exact, clusters, opened, splits, once = usage
        vector, partial_result = heads.head_dim * heads.element_bytes, 4 * heads.group * (heads.head_dim + 2)
        return (
            exact * (heads.token_bytes + 16 + 4 * heads.group)  # With its cell, its position and its proxy's logits.
            + opened * heads.head_dim / 2  # The codes.
            + opened * (1 + clusters * PAGE_SIZE / 2) * (heads.element_bytes + 4)  # Whole pages of scales and scores.
            + clusters * (4 * vector + 36 * heads.group + 16)  # A summary and its logits.
            + 12 * opened / PAGE_SIZE  # The list of opened pages.
            + (splits + clusters / 32 + 2 * once) * 2 * partial_result  # Each is written and read.
            + once * (6 * vector + 24 * heads.head_dim)  # The token that joins, and its cluster's summary and sums.
            + once * heads.head_dim * vector  # The covariance.
            + (once + clusters / 32) * 4 * heads.group * heads.head_dim  # Its products with the queries.
            + once * 8 * heads.head_dim  # The weights, twice.
        )


def _summarise(sums: Tensor, counts: Tensor) -> Tensor:
    """The mean key, the keys' standard deviation and the mean value."""
    means = sums / counts.clamp(min=1)[:, :, None, :, None]
    means[:, :, 1] = (means[:, :, 1] - means[:, :, 0].square()).clamp(min=0).sqrt()
    return means
