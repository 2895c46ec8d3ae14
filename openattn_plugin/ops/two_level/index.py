"""Each KV head's clusters: their summaries, and their rows' codes and positions in pages."""

from dataclasses import dataclass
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
from openattn_plugin.ops.two_level.codebook import DIRECTIONS, SharedCodebook, encode
from openattn_plugin.ops.two_level.pages import FILL_BITS, PAGE_ROWS, count_strata, place_in_page, rank_in_page
from openattn_plugin.ops.usage import Heads
from sparseattn_core.backends import Backend


@dataclass(kw_only=True)
class PagedIndex(Index):
    """Its own number in `layouts` and in the usage is the strata. A slot is a page times its rows, plus a place.

    The pool has a page for each cluster beyond the capacity's, so it can't run out, and its last slot is never used.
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
    most_strata: int

    @classmethod
    def build(cls, rows: Rows, layouts: tuple[Layout, ...], backend: Backend) -> Self:
        storage, is_real, codebook = rows
        with lasting(is_real.device):
            strata, centres = list(map(count_strata, layouts)), codebook.centres.to(storage.keys.dtype)
            fields, members = cls._divide(rows, layouts, strata)
            labels, codes, steps = _encode_members(rows, centres, layouts, members)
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
                most_strata=max(strata),
            )

    def _make_room(self, growth: int, backend: Backend) -> None:
        if growth:
            self.codes, self.pages = F.pad(self.codes, (0, 0, 0, growth)), F.pad(self.pages, (0, growth // PAGE_ROWS))
            self.steps, self.positions = F.pad(self.steps, (0, growth)), F.pad(self.positions, (0, growth))

    def _join_torch(self, rows: Rows, joins: Tensor, position: Tensor, k: Tensor, v: Tensor) -> None:
        batch, kv_heads, size = k.shape
        tensors = rows.codebook.tensors() | {"centres": self.summaries[:, :, 0]}
        by_head = SharedCodebook(**{name: tensor.flatten(0, 1) for name, tensor in tensors.items()})
        clusters = self.layouts[:, 1, None].expand(-1, kv_heads).reshape(-1, 1)
        encoded = encode(k.view(-1, 1, size), by_head, clusters)
        label, code, step = (x.unflatten(0, (batch, -1)) for x in encoded)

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
        own = label[..., None, None].expand(-1, -1, 3, 1, size)
        summary = _summarise(self.sums.gather(3, own), self.counts.gather(-1, label))
        self.summaries[:, :, 1:].scatter_(3, own, summary.to(self.summaries.dtype))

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
            + clusters * (5 * vector + 28 * heads.group + 12)  # A summary, its centre again to join, and its logits.
            + (2 + 12 * opened) / PAGE_ROWS  # The pages' records, and the list of those opened.
            + (strata + clusters / 32 + 2 * once)
            * 8
            * heads.group
            * (heads.size + 2)  # Each part of the softmax, twice.
            + once * (6 * vector + 24 * heads.size)  # The row that joins, and its cluster's summary and sums.
            + once * 4 * heads.size * (2 + DIRECTIONS)  # The weights, twice, and the directions.
        )


def _encode_members(
    rows: Rows, centres: Tensor, layouts: tuple[Layout, ...], members: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Labels, codes and steps in position order."""
    keys, tensors = rows.storage.keys, rows.codebook.tensors() | {"centres": centres}
    labels, steps = keys.new_full(keys.shape[:3], -1, dtype=torch.int16), keys.new_zeros(keys.shape[:3])
    codes = keys.new_zeros(*keys.shape[:3], keys.shape[3] // 2, dtype=torch.int8)
    for sequence, (layout, positions) in enumerate(zip(layouts, members, strict=True)):
        known = SharedCodebook(**{name: tensor[sequence] for name, tensor in tensors.items()}), layout.clusters
        for own in positions.split(chunk_rows(keys.shape[1] * keys.shape[3], keys.device)):
            label, codes[sequence, :, own], steps[sequence, :, own] = encode(wide(keys[sequence, :, own]), *known)
            labels[sequence, :, own] = label.short()
    return labels, codes, steps


def _summarise(sums: Tensor, counts: Tensor) -> Tensor:
    means = sums / counts.clamp(min=1)[:, :, None, :, None]
    means[:, :, 1] = (means[:, :, 1] - means[:, :, 0].square()).clamp(min=0).sqrt()
    return means
