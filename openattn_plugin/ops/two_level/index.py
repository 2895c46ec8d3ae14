"""Each KV head's clusters: their summaries, and their rows' codes and positions in pages."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin.kernels.constants import PAGE_ROWS
from openattn_plugin.ops.clustering import group_members
from openattn_plugin.ops.index import Index, Rows
from openattn_plugin.ops.layout import Layout
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.state import lasting
from openattn_plugin.ops.two_level.attention import attend_torch
from openattn_plugin.ops.two_level.building import encode_pages, label_members, place_members
from openattn_plugin.ops.two_level.codebook import encode
from openattn_plugin.ops.two_level.pages import count_strata, page_records, place_in_page
from openattn_plugin.ops.two_level.stretches import Stretches
from openattn_plugin.ops.usage import Heads
from sparseattn_core.backends import Backend


@dataclass(kw_only=True)
class PagedIndex(Index):
    """Its own number in `layouts` and in the usage is the strata. A slot is a page times its rows, plus a place.

    The pool has a page for each cluster beyond the capacity's, so it can't run out, and its last page is never used.
    """

    # (batch, KV heads, 4, clusters, head size), in the storage's dtype: the centre that the codes start from, and the
    # mean key, the keys' standard deviation and the mean value.
    summaries: Tensor
    codes: Tensor  # int8 (batch, KV heads, slots, head size / 2)
    steps: Tensor  # (batch, KV heads, slots), in the storage's dtype.
    positions: Tensor  # int32 (batch, KV heads, slots)
    first_pages: Tensor  # int32 (batch, KV heads, clusters)
    used_clusters: Tensor  # int32 (batch, KV heads, 1). The last is the stretch that the next row joins.
    stretches: Tensor  # int32 (batch, 2): the `Stretches`.
    most_strata: int

    @property
    def pool(self) -> int:
        return self.steps.shape[-1] // PAGE_ROWS

    @classmethod
    def build(cls, rows: Rows, layouts: tuple[Layout, ...], backend: Backend) -> Self:
        storage, strata = rows.storage, list(map(count_strata, layouts))
        with lasting(storage.keys.device):
            fields, members = cls._divide(rows, layouts, strata)
            labels, centres, used_clusters = label_members(rows, layouts, members, backend)
            order, starts, counts, sums = group_members(storage, labels, centres.shape[2], backend)
            pool = (storage.capacity // PAGE_ROWS + centres.shape[2]) // 8 * 8 + 8  # Eights keep the scores aligned.
            records, first_pages = page_records(counts, pool)
            positions = place_members(order, starts, records, first_pages)
            codes, steps = encode_pages(rows, positions, records, centres, backend)
            return cls(
                **fields,
                counts=counts,
                sums=sums,
                summaries=torch.cat([centres[:, :, None], _summarise(sums, counts).to(centres.dtype)], dim=2),
                codes=codes,
                steps=steps,
                positions=positions,
                first_pages=first_pages,
                used_clusters=counts.new_tensor(used_clusters)[:, None, None].repeat(1, counts.shape[1], 1),
                stretches=counts.new_tensor(list(map(Stretches.of, layouts))),
                most_strata=max(strata),
            )

    def _make_room(self, growth: int, backend: Backend) -> int:
        if growth:
            self.codes = F.pad(self.codes, (0, 0, 0, growth))
            self.steps, self.positions = F.pad(self.steps, (0, growth)), F.pad(self.positions, (0, growth))
        return self.capacity + growth + 1 - self.length

    def _join_torch(self, rows: Rows, joins: Tensor, position: Tensor, k: Tensor, v: Tensor) -> None:
        label = (self.used_clusters.long() - 1).clamp(min=0)
        own = label[..., None, None].expand(-1, -1, 1, 1, k.shape[-1])
        centre = self.summaries.gather(3, own)
        code, step = encode(k[:, :, None], centre[:, :, 0], rows.codebook.weights)

        rank, joining = self.counts.gather(-1, label).long(), joins[:, None, None]
        page = self.first_pages.gather(-1, label) + rank // PAGE_ROWS
        slot = page.where(joining, self.pool - 1) * PAGE_ROWS + place_in_page(rank, label)
        self.codes.scatter_(2, slot[..., None].expand_as(code), code)
        self.steps.scatter_(2, slot, step)
        self.positions.scatter_(2, slot, position.int()[:, None, None].expand_as(slot))

        self._add_to_clusters(label, joins, k, v)
        count = self.counts.gather(-1, label)
        summary = _summarise(self.sums.gather(3, own.expand(-1, -1, 3, -1, -1)), count).to(centre.dtype)
        self.summaries[:, :, 1:].scatter_(3, own.expand_as(summary), summary)

        stretch_rows, most_clusters = self.stretches.T[..., None, None]
        is_full = (count >= stretch_rows) & (self.used_clusters < most_clusters)
        is_next = is_full[..., None, None]
        self.summaries[:, :, :1].scatter_(3, own + is_next, summary[:, :, :1].where(is_next, centre))
        self.first_pages.scatter_(
            -1, label + is_full, (page + 1).int().where(is_full, self.first_pages.gather(-1, label))
        )
        self.used_clusters += is_full

    def _join_triton(self, rows: Rows, lag: int) -> None:
        from openattn_plugin.kernels.two_level.join import join_triton

        join_triton(rows, self, lag)

    def _attend_torch(self, q: Tensor, rows: Rows, usage: Tensor, settings: Settings) -> Tensor:
        return attend_torch(q, rows, self, usage, settings)[0]

    def _attend_triton(self, q: Tensor, scale: float, rows: Rows, usage: Tensor, settings: Settings) -> Tensor:
        from openattn_plugin.kernels.two_level.step import step_triton

        return step_triton(q, scale, rows, self, usage, settings)[0]

    def launch_step(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, rows: Rows, usage: Tensor, settings: Settings
    ) -> Tensor:
        from openattn_plugin.kernels.two_level.step import step_triton

        return step_triton(q, scale, rows, self, usage, settings, (k, v))[0]

    @staticmethod
    def moved_bytes(terms: list[float], heads: Heads, settings: Settings) -> float:
        exact, clusters, opened, strata, once = terms
        vector = heads.size * heads.element_bytes
        return (
            exact * (heads.row_bytes + 16 + 4 * heads.group)  # With its place, its position and its proxy's logits.
            + opened * heads.size / 2  # The codes.
            + opened * (1 + clusters * PAGE_ROWS / 2) * (heads.element_bytes + 4)  # Whole pages of steps and of scores.
            + clusters * (4 * vector + 28 * heads.group + 16)  # A summary and its logits.
            + 12 * opened / PAGE_ROWS  # The list of opened pages.
            + (strata + clusters / 32 + 2 * once)
            * 8
            * heads.group
            * (heads.size + 2)  # Each part of the softmax, twice.
            + once * (6 * vector + 24 * heads.size)  # The row that joins, and its cluster's summary and sums.
            + once * 8 * heads.size  # The weights, twice.
        )


def _summarise(sums: Tensor, counts: Tensor) -> Tensor:
    means = sums / counts.clamp(min=1)[:, :, None, :, None]
    means[:, :, 1] = (means[:, :, 1] - means[:, :, 0].square()).clamp(min=0).sqrt()
    return means
