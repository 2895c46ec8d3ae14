"""Decode segments: each run of consecutive tokens that comes after the fit is a cluster of its own.

RoPE and the text move new keys away from the fitted centres. In the nearest of those they would be coded badly and
hidden among old tokens, and they are the tokens that queries want most. A segment's codes start from the mean key of
the segment before.
"""

from typing import NamedTuple

from torch import Tensor

from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.layout import MAX_SEGMENTS, Layout


class Segments(NamedTuple):
    segment_len: int  # Long enough that the segments last until the sequence has grown by half, and is fitted again.
    max_clusters: int  # With the fitted ones.

    @classmethod
    def of(cls, layout: Layout) -> "Segments":
        count = min((layout.num_clusters + 1) // 2, MAX_SEGMENTS)
        return cls(layout.fitted_len // max(2 * count, 1) + 1, layout.num_clusters + count)


def divide_members(positions: Tensor, layout: Layout) -> tuple[Tensor, list[Tensor]]:
    """The positions that fitted clusters take, and those of each segment, up to the one that the next token joins."""
    if not layout.num_clusters:
        return positions, []
    segment_len, max_clusters = Segments.of(layout)
    first = min(max(layout.fitted_len - layout.sink - layout.recent, 0), len(positions))
    starts = range(first, len(positions) + 1, segment_len)[: max_clusters - layout.num_clusters]
    fitted, *segments = positions.tensor_split(list(starts))
    return fitted, segments


def lens_at_fit(batch: DecodeBatch, slot: int, members: Tensor) -> tuple[int, int] | None:
    """The slot's item of `TwoLevelTables.fitted_lens`."""
    layout = batch.layouts[slot]
    count = layout.fitted_len - layout.sink - layout.recent
    if not (layout.num_clusters and 0 < count <= len(members)):
        return None
    has_padding = batch.num_valid[slot] < batch.host_lens[slot]  # Only then is the device waited for.
    covered = int(members[count - 1]) + 1 if has_padding else layout.sink + count
    return covered + layout.recent, covered
