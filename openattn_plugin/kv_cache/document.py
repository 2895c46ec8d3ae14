"""An indexed document, kept apart from the questions that follow it in the cache."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from openattn_plugin.cluster_index.layer import Fit
from openattn_plugin.cluster_index.queries import QueryMemory
from openattn_plugin.kv_cache.history import TokenHistory
from openattn_plugin.kv_cache.storage import Storage

_LOOSE_TOKENS = 8  # So many last tokens of a document may merge with the question when they are tokenised together.


def _fixed_len(length: int) -> int:
    return length - min(_LOOSE_TOKENS, length // 2)


@dataclass(frozen=True)
class Document:
    """One or several documents of one padded length, as they were indexed. Questions and beams don't change it.

    Their keys and values stay in the cache's storage, but for a copy of the *tail*, which a question may overwrite.
    """

    history: TokenHistory
    tails: tuple[tuple[Tensor, ...], ...]  # For each layer, the keys and values from `tail_start` on.
    queries: tuple[QueryMemory, ...]
    fits: tuple[Fit, ...]  # Empty if there are no clusters.
    sources: tuple[int, ...]  # For each slot of the cache, the document that it holds.
    order: tuple[int, ...]  # `sources` as the user last set them. `generate()` moves slots to suit its input.

    @classmethod
    def of(
        cls, history: TokenHistory, storages: list[Storage], queries: tuple[QueryMemory, ...], fits: tuple[Fit, ...]
    ) -> Self:
        start, end = _fixed_len(history.length) - 1, history.length
        tails = tuple(tuple(x.clone() for x in storage.read(start, end)) for storage in storages)
        copy = history.with_mask(history.valid_mask)
        order = tuple(range(len(history.num_valid)))
        return cls(copy, tails, queries, fits, order, order)

    @property
    def fixed_len(self) -> int:
        """Every input must begin with so many of its tokens."""
        return _fixed_len(self.history.length)

    @property
    def tail_start(self) -> int:
        """An input's last token is always read again, so this is one before the fixed length."""
        return self.fixed_len - 1

    def in_slots(self, slots: list[int], sets_order: bool) -> Self:
        """After the cache has selected these slots. A document that is in none of them is dropped."""
        sources = tuple(self.sources[slot] for slot in slots)
        if len(kept := sorted(set(sources))) == len(self.history.num_valid):
            return replace(self, sources=sources, order=sources if sets_order else self.order)
        sources = tuple(map(kept.index, sources))
        return type(self)(
            self.history.select(kept),
            tuple(tuple(x[kept] for x in tail) for tail in self.tails),
            tuple(memory.select(kept) for memory in self.queries),
            tuple(fit.select(kept) for fit in self.fits),
            sources,
            sources,
        )

    def read(self, layer: int, storage: Storage, start: int = 0) -> tuple[Tensor, ...]:
        """A copy of the keys and values from `start` on, once for each document. `start` is not after `tail_start`."""
        slots = list(map(self.sources.index, range(len(self.history.num_valid))))
        parts = zip(storage.read(start, self.tail_start), self.tails[layer], strict=True)
        return tuple(torch.cat([stored[slots], tail], dim=2) for stored, tail in parts)

    def shortened(self, length: int, storages: list[Storage]) -> Self:
        """Nothing that was worked out from the dropped tokens' keys is kept, nor their queries."""
        start = _fixed_len(length) - 1
        tails = (self.read(layer, storage, start) for layer, storage in enumerate(storages))
        return replace(
            self,
            history=self.history.truncated(length),
            tails=tuple(tuple(x[:, :, : length - start] for x in tail) for tail in tails),
            queries=tuple(memory.without_last(self.history.length - length) for memory in self.queries),
            fits=(),
        )
