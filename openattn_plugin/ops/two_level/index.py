"""Each KV head's clusters: their summaries, and their rows' codes and positions in pages."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin.ops.clustering import chunk_rows, group_members
from openattn_plugin.ops.index import Index, Rows
from openattn_plugin.ops.layout import Layout
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.state import lasting, wide
from openattn_plugin.ops.two_level.attention import attend_torch
from openattn_plugin.ops.two_level.codebook import encode, label_rows
from openattn_plugin.ops.two_level.pages import FILL_BITS, PAGE_ROWS, count_strata, place_in_page, rank_in_page
from openattn_plugin.ops.two_level.stretches import Stretches, divide_members, start_centre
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
    pages: Tensor  # int16 (batch, KV heads, pages): records, or 0.
    last_pages: Tensor  # int32 (batch, KV heads, clusters): the page that each cluster is filling.
    used_pages: Tensor  # int32 (batch, KV heads, 1)
    used_clusters: Tensor  # int32 (batch, KV heads, 1). The last is the stretch that the next row joins.
    stretches: Tensor  # int32 (batch, 2): the `Stretches`.
    most_strata: int

    @classmethod
    def build(cls, rows: Rows, layouts: tuple[Layout, ...], backend: Backend) -> Self:
        storage, is_real, _ = rows
        with lasting(is_real.device):
            strata = list(map(count_strata, layouts))
            fields, members = cls._divide(rows, layouts, strata)
            centres, used_clusters, labels, codes, steps = _encode_members(rows, layouts, members)
            order, starts, counts, sums = group_members(storage, labels, centres.shape[2], backend)

            spans = (counts + PAGE_ROWS - 1) // PAGE_ROWS
            ends = spans.cumsum(-1, dtype=torch.int32)
            page = torch.arange(storage.capacity // PAGE_ROWS + centres.shape[2] + 1, device=ends.device)
            owners = torch.searchsorted(ends, page.repeat(*ends.shape[:2], 1), right=True).clamp(max=ends.shape[-1] - 1)
            first_ranks = (page - (ends - spans).gather(-1, owners)) * PAGE_ROWS
            fills = (counts.gather(-1, owners) - first_ranks).clamp(0, PAGE_ROWS)

            # Places that are not filled get some other row, unseen.
            landing = rank_in_page(torch.arange(PAGE_ROWS, device=ends.device), owners[..., None])
            ranks = (starts.gather(-1, owners) + first_ranks)[..., None] + landing
            positions = order.gather(-1, ranks.flatten(2).clamp_(max=storage.capacity - 1))
            sources = positions.long()
            return cls(
                **fields,
                counts=counts,
                sums=sums,
                summaries=torch.cat([centres[:, :, None], _summarise(sums, counts).to(centres.dtype)], dim=2),
                codes=codes.gather(2, sources[..., None].expand(-1, -1, -1, codes.shape[-1])),
                steps=steps.gather(2, sources),
                positions=positions,
                pages=((owners << FILL_BITS) + fills).where(fills > 0, 0).short(),
                last_pages=ends - 1,
                used_pages=ends[..., -1:].clone(memory_format=torch.contiguous_format),
                used_clusters=counts.new_tensor(used_clusters)[:, None, None].repeat(1, counts.shape[1], 1),
                stretches=counts.new_tensor(list(map(Stretches.of, layouts))),
                most_strata=max(strata),
            )

    def _make_room(self, growth: int, backend: Backend) -> None:
        if growth:
            self.codes, self.pages = F.pad(self.codes, (0, 0, 0, growth)), F.pad(self.pages, (0, growth // PAGE_ROWS))
            self.steps, self.positions = F.pad(self.steps, (0, growth)), F.pad(self.positions, (0, growth))

    def _join_torch(self, rows: Rows, joins: Tensor, position: Tensor, k: Tensor, v: Tensor) -> None:
        label = (self.used_clusters.long() - 1).clamp(min=0)
        own = label[..., None, None].expand(-1, -1, 1, 1, k.shape[-1])
        centre = self.summaries.gather(3, own)
        code, step = encode(k[:, :, None], centre[:, :, 0], rows.codebook.weights)

        rank, joining = self.counts.gather(-1, label).long(), joins[:, None, None]
        needs_page = joining & (rank % PAGE_ROWS == 0)
        page = self.used_pages.where(needs_page, self.last_pages.gather(-1, label))
        self.last_pages.scatter_(-1, label, page)
        self.used_pages += needs_page
        page = page.long().where(joining, self.pages.shape[-1] - 1)
        self.pages.scatter_(-1, page, (((label << FILL_BITS) + rank % PAGE_ROWS + 1) * joining).short())
        slot = page * PAGE_ROWS + place_in_page(rank, label)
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
        self.used_clusters += is_full

    def _join_triton(self, rows: Rows, lag: int) -> None:
        from openattn_plugin.kernels.two_level.join import join_triton

        join_triton(rows, self, lag)

    def _attend_torch(self, q: Tensor, rows: Rows, usage: Tensor, settings: Settings) -> Tensor:
        return attend_torch(q, rows, self, usage, settings)[0]

    def _attend_triton(self, q: Tensor, scale: float, rows: Rows, usage: Tensor, settings: Settings) -> Tensor:
        from openattn_plugin.kernels.two_level.step import step_triton

        return step_triton(q, scale, rows, self, usage, settings)[0]

    @staticmethod
    def moved_bytes(terms: list[float], heads: Heads, settings: Settings) -> float:
        exact, clusters, opened, strata, once = terms
        vector = heads.size * heads.element_bytes
        return (
            exact * (heads.row_bytes + 16 + 4 * heads.group)  # With its place, its position and its proxy's logits.
            + opened * heads.size / 2  # The codes.
            + opened * (1 + clusters * PAGE_ROWS / 2) * (heads.element_bytes + 4)  # Whole pages of steps and of scores.
            + clusters * (4 * vector + 28 * heads.group + 12)  # A summary and its logits.
            + (2 + 12 * opened) / PAGE_ROWS  # The pages' records, and the list of those opened.
            + (strata + clusters / 32 + 2 * once)
            * 8
            * heads.group
            * (heads.size + 2)  # Each part of the softmax, twice.
            + once * (6 * vector + 24 * heads.size)  # The row that joins, and its cluster's summary and sums.
            + once * 8 * heads.size  # The weights, twice.
        )


def _encode_members(
    rows: Rows, layouts: tuple[Layout, ...], members: list[Tensor]
) -> tuple[Tensor, list[int], Tensor, Tensor, Tensor]:
    """The centres, each sequence's clusters in use, and the labels, codes and steps in position order."""
    keys, codebook, used_clusters = rows.storage.keys, rows.codebook, []
    most_clusters = max(1, *(Stretches.of(layout).most_clusters for layout in layouts))
    centres = F.pad(codebook.centres.to(keys.dtype), (0, 0, 0, most_clusters - codebook.centres.shape[2]))
    labels, steps = keys.new_full(keys.shape[:3], -1, dtype=torch.int16), keys.new_zeros(keys.shape[:3])
    codes = keys.new_zeros(*keys.shape[:3], keys.shape[3] // 2, dtype=torch.int8)
    for sequence, (layout, positions) in enumerate(zip(layouts, members, strict=True)):
        own_keys, own_centres, weights = keys[sequence], centres[sequence], codebook.weights[sequence]
        fitted, stretches = divide_members(positions, layout)
        known = wide(own_centres[:, : max(layout.clusters, 1)]), weights, codebook.directions[sequence]
        chunk = chunk_rows(keys.shape[1] * keys.shape[3], keys.device)
        for own in fitted.split(chunk):
            labels[sequence, :, own] = label_rows(wide(own_keys[:, own]), *known, codebook.reaches[sequence]).short()
        for cluster, (before, own) in enumerate(pairwise([fitted, *stretches]), layout.clusters):
            own_centres[:, cluster], labels[sequence, :, own] = start_centre(own_keys, before, layout), cluster
        for own in positions.split(chunk):
            origins = own_centres.take_along_dim(labels[sequence, :, own, None].long(), 1)
            codes[sequence, :, own], steps[sequence, :, own] = encode(wide(own_keys[:, own]), origins, weights)
        used_clusters.append(layout.clusters + len(stretches))
    return centres, used_clusters, labels, codes, steps


def _summarise(sums: Tensor, counts: Tensor) -> Tensor:
    means = sums / counts.clamp(min=1)[:, :, None, :, None]
    means[:, :, 1] = (means[:, :, 1] - means[:, :, 0].square()).clamp(min=0).sqrt()
    return means
