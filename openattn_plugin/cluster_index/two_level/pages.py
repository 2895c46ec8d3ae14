"""Where a cluster keeps its members' codes: in a run of pages. Only the last cluster grows, so no code ever moves.

A head's opened tokens are dealt into splits, each of which has the same cells of every page and chooses its share of
the exact tokens. Splits then need nothing from each other, so one program of a kernel can choose and read a split.
"""

import torch
from torch import Tensor

from openattn_plugin.cluster_index.layout import Layout
from openattn_plugin.kernels.constants import FILL_BITS, MILLION, PAGE_SIZE

_MAX_SPLITS = 32
_SPLIT_LEN = 2048
_SPLIT_ALLOWANCE = 40  # With fewer tokens to choose, a split's best would stray too far from the head's.


def count_splits(layout: Layout) -> int:
    allowance = layout.fitted_len * layout.millionths // MILLION
    most = min(layout.fitted_len // _SPLIT_LEN, allowance // _SPLIT_ALLOWANCE, _MAX_SPLITS)
    return 1 << max(most.bit_length() - 1, 0)


def _reverse_bits(x: Tensor) -> Tensor:
    x = (x & 7) << 3 | (x >> 3 & 7)
    return (x & 9) << 2 | (x & 18) | (x >> 2 & 9)


def place_in_page(rank: Tensor, cluster: Tensor) -> Tensor:
    """For a cluster's member of this rank. Members go to the splits in turn, however many splits there are."""
    return _reverse_bits(rank + cluster)


def rank_in_page(place: Tensor, cluster: Tensor) -> Tensor:
    return (_reverse_bits(place) - cluster) % PAGE_SIZE


def is_filled(place: Tensor, record: Tensor) -> Tensor:
    return rank_in_page(place, record >> FILL_BITS) < record % 2**FILL_BITS


def page_records(counts: Tensor, pages: int) -> tuple[Tensor, Tensor]:
    """The first `pages` records (batch, heads, pages), with 0 for an unused page, and each cluster's first page."""
    spans = (counts + PAGE_SIZE - 1) // PAGE_SIZE
    ends = spans.cumsum(-1, dtype=torch.int32)
    page = torch.arange(pages, dtype=torch.int32, device=ends.device).repeat(*ends.shape[:2], 1)
    clusters, first_pages = torch.searchsorted(ends, page, right=True).clamp(max=ends.shape[-1] - 1), ends - spans
    fills = (counts.gather(-1, clusters) - (page - first_pages.gather(-1, clusters)) * PAGE_SIZE).clamp(max=PAGE_SIZE)
    return ((clusters << FILL_BITS) + fills).where(fills > 0, 0), first_pages
