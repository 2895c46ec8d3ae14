"""Each KV head's clusters: their summaries, and their members' codes and positions in pages."""

from dataclasses import dataclass

from torch import Tensor

from openattn_plugin.cluster_index.base import ClusterIndex
from openattn_plugin.kernels.constants import PAGE_SIZE


@dataclass(kw_only=True)
class TwoLevelTables(ClusterIndex):
    """A *cell* holds one member's code, scale and position. Its number is its page times the page size, plus its place.

    There is a page for each cluster beyond those that the capacity fills, so they can't run out. The last is a dummy.
    """

    # (slots, KV heads, 4, clusters, head dim), in the keys' dtype: the centre that the codes start from, the mean key,
    # the keys' standard deviation and the mean value.
    summaries: Tensor
    # Of the fitted clusters' values with their keys, (slots, KV heads, head dim, head dim) in the keys' dtype. It is
    # divided by its scale (slots, KV heads, 1, 1), since float16 hasn't the range.
    covariances: Tensor
    covariance_scales: Tensor
    codes: Tensor  # int8 (slots, KV heads, cells, head dim / 2)
    code_scales: Tensor  # (slots, KV heads, cells), in the keys' dtype.
    positions: Tensor  # int32 (slots, KV heads, cells)
    first_pages: Tensor  # int32 (slots, KV heads, clusters)
    used_clusters: Tensor  # int32 (slots, KV heads, 1). The last is the segment that the next token joins.
    segments: Tensor  # int32 (slots, 2): the fields of `Segments`.
    max_splits: int
    # For each slot, the length at which its first segment is empty, and how much of that the fitted clusters cover.
    # It is None for a sequence that is read whole, or is shorter than what was fitted.
    fitted_lens: tuple[tuple[int, int] | None, ...]

    @property
    def num_pages(self) -> int:
        return self.positions.shape[-1] // PAGE_SIZE
