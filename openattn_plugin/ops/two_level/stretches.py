"""Clusters for the rows that come after the fit: each stretch of consecutive rows is one.

The rotary position and the text move new keys away from the fitted centres. In the nearest of those they would be coded
badly and hidden among old rows, and they are the rows that queries want most. A stretch's codes start from the mean key
of the stretch before.
"""

from typing import NamedTuple

from torch import Tensor

from openattn_plugin.ops.layout import MOST_STRETCHES, Layout
from openattn_plugin.ops.state import wide


class Stretches(NamedTuple):
    rows: int  # In each. They last until the context has grown by half, and is fitted again.
    most_clusters: int  # With the fitted ones.

    @classmethod
    def of(cls, layout: Layout) -> "Stretches":
        count = min((layout.clusters + 1) // 2, MOST_STRETCHES)
        return cls(layout.fitted_rows // max(2 * count, 1) + 1, layout.clusters + count)


def divide_members(positions: Tensor, layout: Layout) -> tuple[Tensor, list[Tensor]]:
    """The positions that fitted clusters take, and those of each stretch, up to the one that the next row will join."""
    if not layout.clusters:
        return positions, []
    rows, most_clusters = Stretches.of(layout)
    first = min(max(layout.fitted_rows - layout.sink - layout.recent, 0), len(positions))
    starts = range(first, len(positions) + 1, rows)[: most_clusters - layout.clusters]
    fitted, *stretches = positions.tensor_split(list(starts))
    return fitted, stretches


def start_centre(keys: Tensor, before: Tensor, layout: Layout) -> Tensor:
    """(KV heads, head size), for the stretch that follows the positions `before`."""
    last = before[-Stretches.of(layout).rows :]
    return wide(keys[:, last]).sum(1) / max(len(last), 1)
