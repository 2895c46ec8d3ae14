"""What both searches' indexes have in common, and the decode step that reads one.

The sink tokens, the recent tokens and padding belong to no cluster. The other tokens are the clusters' *members*. A
token joins a cluster when it stops being recent, so no step has to take one out.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.per_sequence import PerSequence, persistent_tensors
from openattn_plugin.cluster_index.usage import HeadShape
from openattn_plugin.kernels.constants import MILLION
from openattn_plugin.kernels.kv_view import KVView
from openattn_plugin.settings import Settings
from sparseattn_core.precision import at_least_float32

SPARE_STEPS = 128  # Room is made for steps to come, so that the host knows when to make more without asking the device.
NewToken = tuple[Tensor, Tensor]  # A key and a value, each (batch, KV heads, head dim).


@dataclass(kw_only=True)
class ClusterIndex(PerSequence, ABC):
    codebook: Any
    # int32 (slots, 5): the budget in millionths, the fitted clusters, the flat search's top tokens or the two-level
    # search's splits, the recent tokens, and the first position after the sink.
    layouts: Tensor
    sinks: Tensor = field(metadata={"fill": -1})  # int32 (slots, the most sink tokens): positions, or -1.
    counts: Tensor  # int32 (slots, heads that have clusters, clusters)
    sums: Tensor  # (slots, the same heads, 3, clusters, head dim): of k, k² and v.
    seq_lens: tuple[int, ...]  # The index is ready for the step at which its sequences have these lengths.
    capacity: int  # That of the storage when room was last made.
    max_recent: int
    spare_steps: int = 0
    max_chosen: int = 0  # No step chooses more tokens before the spare steps are used up.
    most_lag: ClassVar[int] = SPARE_STEPS  # An index that is so many tokens behind is built again.

    @classmethod
    @abstractmethod
    def build(cls, codebook: Any, kv: KVView, batch: DecodeBatch) -> Self: ...

    @staticmethod
    def _divide(kv: KVView, batch: DecodeBatch, third_column: list[int]) -> tuple[dict[str, Any], list[Tensor]]:
        """The fields that no cluster affects, and the positions of each sequence's members."""
        layouts, members = batch.layouts, []
        sinks = batch.seq_lens.new_full((len(layouts), max(1, *(layout.sink for layout in layouts))), -1)
        for slot, layout in enumerate(layouts):
            positions = batch.valid_positions(slot, skipped_last=layout.recent)
            sinks[slot, : min(layout.sink, len(positions))] = positions[: layout.sink]
            members.append(positions[layout.sink :])
        rows = [(x.millionths, x.num_clusters, n, x.recent) for x, n in zip(layouts, third_column, strict=True)]
        table = torch.cat([sinks.new_tensor(rows), sinks.amax(1, True) + 1], dim=1)
        sizes = {"seq_lens": batch.host_lens, "capacity": kv.shape[2], "max_recent": max(x.recent for x in layouts)}
        return {"layouts": table, "sinks": sinks, **sizes}, members

    def put(self, slot: int, single: Self) -> None:
        """Both must have room for the same capacity. Room for more steps must then be made again."""
        with persistent_tensors(self.counts.device):
            super().put(slot, single)
        self.seq_lens = (*self.seq_lens[:slot], *single.seq_lens, *self.seq_lens[slot + 1 :])
        self.max_recent, self.spare_steps = max(self.max_recent, single.max_recent), 0

    def rewind(self, seq_lens: tuple[int, ...]) -> bool:
        """Forget the tokens that came after the fit, if it can then catch up with these lengths. False if not.

        The storage must hold what it did before each length.
        """
        return False

    def has_room(self, kv: KVView, steps: int) -> bool:
        return self.spare_steps >= steps and self.capacity == kv.shape[2]

    def make_room(self, kv: KVView, batch: DecodeBatch) -> None:
        with persistent_tensors(self.counts.device):
            self.spare_steps, self.capacity = self._make_room(kv.shape[2] - self.capacity, batch), kv.shape[2]
        pairs = zip(batch.layouts, batch.num_valid, strict=True)
        self.max_chosen = max((num_valid + self.spare_steps) * x.millionths // MILLION for x, num_valid in pairs)

    @abstractmethod
    def _make_room(self, growth: int, batch: DecodeBatch) -> int:
        """For `growth` more tokens of capacity. It gives the number of steps that there is room for."""

    def catch_up(self, kv: KVView, batch: DecodeBatch, lags: list[int]) -> None:
        """The tokens that have stopped being recent in each slot's last `lags` steps join their clusters."""
        if len(set(lags)) > 1:
            for slot, lag in enumerate(lags):
                self.of_slot(slot).catch_up(kv.of_slot(slot), batch.of_slot(slot), [lag])
        elif lags[0] and batch.backend == "triton":
            self._join_triton(kv, batch, lags[0])
        else:
            with persistent_tensors(self.counts.device):
                for lag in reversed(range(lags[0])):
                    self._join_torch(*self._joining_token(kv, batch, lag))
        self.seq_lens = tuple(seq_len + lag for seq_len, lag in zip(self.seq_lens, lags, strict=True))
        self.spare_steps -= max(lags)

    def _joining_token(self, kv: KVView, batch: DecodeBatch, lag: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For the token that stopped being recent `lag` steps ago: whether it joins, its position, key and value."""
        position = (batch.seq_lens - 1 - lag - self.layouts[:, 3]).long()
        joins = (position >= self.layouts[:, 4]) & batch.valid_mask.gather(1, position.clamp(min=0)[:, None])[:, 0]
        wanted = position.where(joins, -1)[:, None, None].expand(-1, kv.shape[1], 1)
        k, v = (at_least_float32(kv.gather(stored, wanted))[:, :, 0] for stored in (kv.keys, kv.values))
        return joins, position.clamp(min=0), k, v

    def _add_to_clusters(self, label: Tensor, joins: Tensor, k: Tensor, v: Tensor) -> None:
        """`label` is (slots, heads, 1), and `k` and `v` are (slots, heads, head dim)."""
        self.counts.scatter_add_(-1, label, joins.int()[:, None, None].expand_as(label))
        terms = torch.stack([k, k.square(), v], dim=2)[:, :, :, None]
        self.sums.scatter_add_(3, label[..., None, None].expand_as(terms), terms)

    @abstractmethod
    def _join_torch(self, joins: Tensor, position: Tensor, k: Tensor, v: Tensor) -> None: ...

    @abstractmethod
    def _join_triton(self, kv: KVView, batch: DecodeBatch, steps: int) -> None: ...

    def fixed_positions(self, batch: DecodeBatch) -> Tensor:
        """The sink and the recent tokens: (slots, 1, items) positions, or -1."""
        (recent, first_member), seq_lens = self.layouts[:, 3:].T[..., None], batch.seq_lens[:, None]
        newest = seq_lens + torch.arange(-self.max_recent, 0, device=self.sinks.device)
        is_recent = (newest >= seq_lens - recent) & (newest >= first_member)
        is_recent &= batch.valid_mask.gather(1, newest.clamp(min=0))
        return torch.cat([self.sinks, newest.where(is_recent, -1)], dim=-1)[:, None]

    def allowance(self, num_valid: Tensor, num_fixed: Tensor, num_clusters: Tensor) -> Tensor:
        """The tokens that the budget leaves to be chosen, after the fixed ones and the clusters: (slots, heads, 1)."""
        millionths = self.layouts[:, 0, None, None].long()
        return (num_valid * millionths // MILLION - num_fixed - (3 * num_clusters + 1) // 2).clamp(0, self.max_chosen)

    def attend(
        self, q: Tensor, scale: float, kv: KVView, batch: DecodeBatch, usage: Tensor, slots: Tensor | None = None
    ) -> Tensor:
        """Sparse attention for the last tokens' queries (batch, heads, head dim). It adds to `usage`.

        `slots` has each query's slot, if the queries are not those of all the slots in order.
        """
        if batch.backend == "triton":
            with torch.cuda.device_of(q):
                return self._attend_triton(q.contiguous(), scale, kv, batch, usage, slots)
        with persistent_tensors(q.device):
            index, batch = (
                (self, batch) if slots is None else (self.select(slots.tolist()), batch.select(slots.tolist()))
            )
            return index._attend_torch(at_least_float32(q) * scale, kv, batch, usage, slots).to(q.dtype)

    @abstractmethod
    def launch_step(
        self, q: Tensor, new_token: NewToken, scale: float, kv: KVView, batch: DecodeBatch, usage: Tensor
    ) -> Tensor:
        """Store the new token, attend, and prepare the next step, all in kernels that a CUDA graph can replay.

        Each time that they have run, `LayerIndex.count_launched_step` must follow.
        """

    @abstractmethod
    def _attend_torch(self, q: Tensor, kv: KVView, batch: DecodeBatch, usage: Tensor, slots: Tensor | None) -> Tensor:
        """`q` includes the softmax's scale. The index and the batch are in its order, and only `kv` is by slot."""

    @abstractmethod
    def _attend_triton(
        self, q: Tensor, scale: float, kv: KVView, batch: DecodeBatch, usage: Tensor, slots: Tensor | None
    ) -> Tensor: ...

    @staticmethod
    @abstractmethod
    def moved_bytes(usage: list[float], heads: HeadShape, settings: Settings) -> float:
        """What the kernels move for one KV head and each valid token, from the mean of each term of the usage."""
