"""The fitted part of an index. With the keys and values, it determines all the rest."""

from abc import ABC, abstractmethod
from typing import Self

from torch import Tensor

from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.layout import READ_ALL, Layout
from openattn_plugin.cluster_index.per_sequence import PerSequence, persistent_tensors
from openattn_plugin.cluster_index.queries import QueryMemory
from openattn_plugin.cluster_index.rope import Rotation
from openattn_plugin.kernels.kv_view import KVView
from openattn_plugin.settings import Settings
from sparseattn_core.precision import at_least_float32

Shapes = dict[str, tuple[int, ...]]


def max_clusters(layouts: tuple[Layout, ...]) -> int:
    """The length of a batch's cluster axis. A sequence uses as many clusters as its layout has."""
    return max(1, *(layout.num_clusters for layout in layouts))


class Codebook(PerSequence, ABC):
    """Once fitted it is never changed, so a document can keep the one that it was indexed with."""

    @staticmethod
    @abstractmethod
    def shapes(
        kv_shape: tuple[int, ...], num_heads: int, layouts: tuple[Layout, ...], settings: Settings
    ) -> Shapes: ...

    @classmethod
    def fit(
        cls, kv: KVView, batch: DecodeBatch, queries: QueryMemory, rotation: Rotation, kept: dict[int, Self]
    ) -> Self:
        """Each sequence is fitted as if it were alone, but for the slots that `kept` has a codebook for."""
        with persistent_tensors(kv.keys.device):
            shapes = cls.shapes(kv.shape, queries.question.shape[1], batch.layouts, batch.settings)
            codebook = cls(**{name: at_least_float32(kv.keys.new_zeros(shape)) for name, shape in shapes.items()})
            codebook.divisors().fill_(1)
            for slot, layout in enumerate(batch.layouts):
                if slot in kept:
                    codebook.put(slot, kept[slot])
                elif layout != READ_ALL:
                    positions = batch.valid_positions(slot)[layout.sink : layout.fitted_len - layout.recent]
                    moments = queries.geometry(slot, layout.fitted_len, rotation)
                    codebook._fit_slot(slot, kv, positions, moments, batch)
            return codebook

    @abstractmethod
    def divisors(self) -> Tensor:
        """What is divided by, and so can't be left at zero for a sequence that isn't fitted."""

    @abstractmethod
    def _fit_slot(self, slot: int, kv: KVView, positions: Tensor, moments: Tensor, batch: DecodeBatch) -> None:
        """Fit to the keys at `positions`, under each query head's geometry."""
