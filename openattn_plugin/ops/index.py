"""The part of an index that follows from its codebook, and the decode step that reads it.

Sink rows, recent rows and padding belong to no cluster, so no step has to take them out of one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from openattn_plugin.kernels.constants import MILLION
from openattn_plugin.ops.layout import Layout
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.state import PerSequence, lasting, wide
from openattn_plugin.ops.storage import Storage
from openattn_plugin.ops.usage import Heads
from sparseattn_core.backends import Backend

SPARE_STEPS = 128  # Room is made for steps to come, so that the host knows when without asking the device.


class Rows(NamedTuple):
    """What an index is a function of."""

    storage: Storage
    is_real: Tensor  # (batch, capacity)
    codebook: Any


@dataclass(kw_only=True)
class Index(PerSequence, ABC):
    # int32 (batch, 5): millionths, clusters, a number of the search's own, recent, the first position after the sink.
    layouts: Tensor
    sinks: Tensor  # int32 (batch, most sink rows): positions, or -1.
    counts: Tensor  # int32 (batch, heads that have clusters, clusters)
    sums: Tensor  # (batch, the same heads, 3, clusters, head size): of k, k² and v.
    length: int  # The storage's length at the step that the index is ready for.
    capacity: int
    most_recent: int
    spare_steps: int = 0
    most_chosen: int = 0  # No step chooses more rows before the spare steps are used up.

    @classmethod
    @abstractmethod
    def build(cls, rows: Rows, layouts: tuple[Layout, ...], backend: Backend) -> Self: ...

    @staticmethod
    def _divide(rows: Rows, layouts: tuple[Layout, ...], own: list[int]) -> tuple[dict[str, Any], list[Tensor]]:
        """The fields that no cluster affects, and the positions of each sequence's members."""
        storage, is_real, _ = rows
        sinks = is_real.new_full((len(layouts), max(1, *(layout.sink for layout in layouts))), -1, dtype=torch.int32)
        members = []
        for sequence, layout in enumerate(layouts):
            real = is_real[sequence, : max(storage.length - layout.recent, 0)].nonzero()[:, 0]
            sinks[sequence, : min(layout.sink, len(real))] = real[: layout.sink]
            members.append(real[layout.sink :])
        table = sinks.new_tensor([(x.millionths, x.clusters, n, x.recent) for x, n in zip(layouts, own, strict=True)])
        sizes = {"length": storage.length, "capacity": storage.capacity, "most_recent": max(x.recent for x in layouts)}
        return {"layouts": torch.cat([table, sinks.amax(1, True) + 1], dim=1), "sinks": sinks, **sizes}, members

    def has_room(self, storage: Storage) -> bool:
        """For the rows that have aged, and for one more."""
        return self.spare_steps > storage.length - self.length and self.capacity == storage.capacity

    def make_room(self, capacity: int, layouts: tuple[Layout, ...], real_rows: list[int], backend: Backend) -> None:
        with lasting(self.counts.device):
            self.spare_steps, self.capacity = self._make_room(capacity - self.capacity, backend), capacity
        pairs = zip(layouts, real_rows, strict=True)
        self.most_chosen = max((rows + self.spare_steps) * layout.millionths // MILLION for layout, rows in pairs)

    @abstractmethod
    def _make_room(self, growth: int, backend: Backend) -> int:
        """Gives the number of steps that there is room for."""

    def catch_up(self, rows: Rows, backend: Backend) -> None:
        """The rows that have aged since the last call join their clusters. There must be room."""
        for lag in reversed(range(rows.storage.length - self.length)):
            if backend == "triton":
                self._join_triton(rows, lag)
            else:
                with lasting(self.counts.device):
                    self._join_torch(rows, *self._aged_row(rows, lag))
            self.spare_steps -= 1
        self.length = rows.storage.length

    def _aged_row(self, rows: Rows, lag: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For the row that left the recent ones `lag` steps ago: whether it joins, its position, key and value."""
        storage, is_real, _ = rows
        sequences = torch.arange(len(is_real), device=is_real.device)
        position = storage.device_length - 1 - lag - self.layouts[:, 3]
        joins = (position >= self.layouts[:, 4]) & is_real[sequences, position.clamp(min=0)]
        position = position.clamp(min=0)
        k, v = (wide(x[sequences, :, position]).where(joins[:, None, None], 0) for x in (storage.keys, storage.values))
        return joins, position, k, v

    def _add_to_clusters(self, label: Tensor, joins: Tensor, k: Tensor, v: Tensor) -> None:
        """`label` is (batch, heads, 1), and `k` and `v` are (batch, heads, head size)."""
        self.counts.scatter_add_(-1, label, joins.int()[:, None, None].expand_as(label))
        terms = torch.stack([k, k.square(), v], dim=2)[:, :, :, None]
        self.sums.scatter_add_(3, label[..., None, None].expand_as(terms), terms)

    @abstractmethod
    def _join_torch(self, rows: Rows, joins: Tensor, position: Tensor, k: Tensor, v: Tensor) -> None: ...

    @abstractmethod
    def _join_triton(self, rows: Rows, lag: int) -> None: ...

    def edge_rows(self, rows: Rows) -> Tensor:
        """The sink and the recent rows: (batch, 1, slots) positions, or -1."""
        length, (recent, first_member) = rows.storage.length, self.layouts[:, 3:].T[..., None]
        newest = torch.arange(max(length - self.most_recent, 0), length, device=self.sinks.device)
        is_recent = (newest >= length - recent) & (newest >= first_member) & rows.is_real[:, newest]
        return torch.cat([self.sinks, newest.where(is_recent, -1)], dim=-1)[:, None]

    def exact_allowance(self, real_rows: Tensor, fixed: Tensor, clusters: Tensor) -> Tensor:
        """What the budget leaves for chosen rows, after `clusters` and `fixed` rows: (batch, heads, 1)."""
        millionths = self.layouts[:, 0, None, None].long()
        return (real_rows * millionths // MILLION - fixed - (3 * clusters + 1) // 2).clamp(0, self.most_chosen)

    def attend(
        self, q: Tensor, scale: float, rows: Rows, usage: Tensor, settings: Settings, backend: Backend
    ) -> Tensor:
        """Sparse attention for the last row's queries (batch, heads, head size). It adds to `usage`."""
        if backend == "triton":
            with torch.cuda.device_of(q):
                return self._attend_triton(q.contiguous(), scale, rows, usage, settings)
        with lasting(q.device):
            return self._attend_torch(wide(q) * scale, rows, usage, settings).to(q.dtype)

    def launch_step(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, rows: Rows, usage: Tensor, settings: Settings
    ) -> Tensor:
        """Append a row, attend, and get ready for the next step, all in kernels. The host's counts stay as they are."""
        rows.storage.append_on_device(k[:, :, None], v[:, :, None])
        out = self._attend_triton(q, scale, rows, usage, settings)
        self._join_triton(rows, lag=-1)
        return out

    @abstractmethod
    def _attend_torch(self, q: Tensor, rows: Rows, usage: Tensor, settings: Settings) -> Tensor:
        """`q` includes the softmax's scale."""

    @abstractmethod
    def _attend_triton(self, q: Tensor, scale: float, rows: Rows, usage: Tensor, settings: Settings) -> Tensor: ...

    @staticmethod
    @abstractmethod
    def moved_bytes(terms: list[float], heads: Heads, settings: Settings) -> float:
        """What the kernels move for one KV head and each real row, from the mean of the usage's terms."""
