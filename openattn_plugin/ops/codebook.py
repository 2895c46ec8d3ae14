"""The fitted part of an index. With the keys and values, it determines all the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

from torch import Tensor

from openattn_plugin.ops.layout import READ_ALL, Layout
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.state import PerSequence, lasting, wide
from sparseattn_core.backends import Backend

Shapes = dict[str, tuple[int, ...]]


def most_clusters(layouts: tuple[Layout, ...]) -> int:
    """The length of a batch's cluster axis. A sequence uses as many as its layout has."""
    return max(1, *(layout.clusters for layout in layouts))


class Codebook(PerSequence, ABC):
    @staticmethod
    @abstractmethod
    def shapes(keys: Tensor, heads: int, layouts: tuple[Layout, ...], settings: Settings) -> Shapes: ...

    @classmethod
    def fit(
        cls,
        keys: Tensor,
        is_real: Tensor,
        heads: int,
        geometry: Callable[[int, int], Tensor],
        layouts: tuple[Layout, ...],
        settings: Settings,
        backend: Backend,
    ) -> Self:
        """Each sequence is fitted as if it were alone. `geometry(sequence, rows)` gives its M."""
        with lasting(keys.device):
            shapes = cls.shapes(keys, heads, layouts, settings)
            codebook = cls(**{name: wide(keys.new_zeros(shape)) for name, shape in shapes.items()})
            codebook.scales().fill_(1)
            for sequence, layout in enumerate(layouts):
                if layout != READ_ALL:
                    rows = is_real[sequence].nonzero()[layout.sink : layout.fitted_rows - layout.recent, 0]
                    moments = geometry(sequence, layout.fitted_rows)
                    codebook._fit_sequence(sequence, keys[sequence], rows, moments, layout.clusters, settings, backend)
            return codebook

    @abstractmethod
    def scales(self) -> Tensor:
        """What is divided by, and so can't be left at zero for a sequence that isn't fitted."""

    @abstractmethod
    def _fit_sequence(
        self,
        sequence: int,
        keys: Tensor,
        rows: Tensor,
        moments: Tensor,
        clusters: int,
        settings: Settings,
        backend: Backend,
    ) -> None:
        """Fit to `rows` of `keys` (KV heads, capacity, head size)."""
