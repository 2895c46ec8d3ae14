"""The upkeep of one layer's codebook and cluster index."""

from typing import NamedTuple

from openattn_plugin.cluster_index.base import ClusterIndex
from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.codebook import Codebook
from openattn_plugin.cluster_index.layout import Layout
from openattn_plugin.cluster_index.queries import QueryMemory
from openattn_plugin.cluster_index.rope import Rotation
from openattn_plugin.cluster_index.searches import SEARCHES
from openattn_plugin.kernels.kv_view import KVView
from openattn_plugin.settings import Settings


class Fit(NamedTuple):
    """A codebook, and what it was fitted for."""

    codebook: Codebook
    settings: Settings
    layouts: tuple[Layout, ...]

    def select(self, slots: list[int]) -> "Fit":
        return Fit(self.codebook.select(slots), self.settings, tuple(self.layouts[slot] for slot in slots))


class LayerIndex:
    """The codebook is fitted, and the index built from it, by the first step that needs them."""

    def __init__(self, fit: Fit | None = None, index: ClusterIndex | None = None) -> None:
        self.fit, self.index = fit, index

    def select(self, slots: list[int]) -> "LayerIndex":
        return LayerIndex(self.fit and self.fit.select(slots), self.index and self.index.select(slots))

    def truncate(self, seq_len: int) -> None:
        """Tokens from `seq_len` on are about to be replaced."""
        if self.index is not None and max(self.index.seq_lens) > seq_len:
            self.rewind(seq_len)

    def rewind(self, seq_len: int) -> None:
        """Keep only what the index has of the fitted tokens, or none of it if it can't. The first `seq_len` stay."""
        index, self.index = self.index, None
        if index and index.rewind((seq_len,) * len(index.seq_lens)):
            self.index = index

    def is_fitted_for(self, batch: DecodeBatch) -> bool:
        return self.fit is not None and self.fit[1:] == (batch.settings, batch.layouts)

    def is_ready_for(self, batch: DecodeBatch) -> bool:
        """Whether `prepare` has nothing to do, but for following a storage that has grown."""
        index = self.index
        return bool(index and index.seq_lens == batch.host_lens and index.spare_steps > 0 and self.is_fitted_for(batch))

    def count_launched_step(self, next_lens: tuple[int, ...]) -> int:
        """`ClusterIndex.launch_step` has run, and the index is ready for these lengths. It gives the spare steps."""
        assert self.index is not None
        self.index.seq_lens, self.index.spare_steps = next_lens, self.index.spare_steps - 1
        return self.index.spare_steps

    def _slots_to_fit(self, batch: DecodeBatch) -> set[int]:
        fitted = self.fit.layouts if self.fit and self.fit.settings == batch.settings else [None] * len(batch.layouts)
        return {slot for slot, layout in enumerate(batch.layouts) if layout != fitted[slot]}

    def refit(self, kv: KVView, batch: DecodeBatch, queries: QueryMemory, rotation: Rotation) -> Codebook:
        """The codebook for the batch. Only the sequences whose layout has changed are fitted again."""
        if self.fit is None or not self.is_fitted_for(batch):
            self.index, unchanged = None, set(range(len(batch.layouts))) - self._slots_to_fit(batch)
            kept = {slot: self.fit.codebook.of_slot(slot) for slot in unchanged} if self.fit else {}
            codebook = SEARCHES[batch.settings.search].codebook_type.fit(kv, batch, queries, rotation, kept)
            self.fit = Fit(codebook, batch.settings, batch.layouts)
        return self.fit.codebook

    def prepare(self, kv: KVView, batch: DecodeBatch, queries: QueryMemory, rotation: Rotation) -> ClusterIndex:
        """The index, ready for the batch's step. It reads no recent token, so the new one need not be stored yet."""
        index, self.index = self.index, None  # If this is interrupted, a half-changed index is not left behind.
        stale = self._slots_to_fit(batch) | _lagging_slots(index, batch)
        index_type = SEARCHES[batch.settings.search].index_type
        if index is None or len(stale) == len(batch.layouts):
            index = None  # Its memory is free before the next is built.
            index = _build(index_type, self.refit(kv, batch, queries, rotation), kv, batch)
        else:
            _catch_up(index, kv, batch)
            index.codebook = codebook = self.refit(kv, batch, queries, rotation)
            for slot in stale:
                index.put(slot, _build(index_type, codebook.of_slot(slot), kv.of_slot(slot), batch.of_slot(slot)))
        if not index.has_room(kv, 1):
            index.make_room(kv, batch)
        self.index = index
        return index


def _lags(index: ClusterIndex, batch: DecodeBatch) -> list[int]:
    return [now - then for now, then in zip(batch.host_lens, index.seq_lens, strict=True)]


def _lagging_slots(index: ClusterIndex | None, batch: DecodeBatch) -> set[int]:
    """Those that can't catch up."""
    return {slot for slot, lag in enumerate(_lags(index, batch)) if not 0 <= lag < index.most_lag} if index else set()


def _catch_up(index: ClusterIndex, kv: KVView, batch: DecodeBatch) -> None:
    lags = [lag if 0 <= lag < index.most_lag else 0 for lag in _lags(index, batch)]
    if not index.has_room(kv, max(lags) + 1):
        index.make_room(kv, batch)
    index.catch_up(kv, batch, lags)


def _build(index_type: type[ClusterIndex], codebook: Codebook, kv: KVView, batch: DecodeBatch) -> ClusterIndex:
    """A question's tokens join one by one, as they would in a kept index, so that both round their sums alike."""
    index = index_type.build(codebook, kv, batch)
    if index.rewind(batch.host_lens):
        _catch_up(index, kv, batch)
    return index
