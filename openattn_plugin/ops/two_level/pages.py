"""Where a cluster keeps its rows' codes: in a run of pages. Only the last cluster grows, so no row ever moves.

A head's opened rows are dealt into strata, each of which takes the same stretch of every page and chooses its own share
of the exact rows. Strata then need nothing from each other, and a kernel's program can choose and read one alone.
"""

import torch
from torch import Tensor

from openattn_plugin.kernels.constants import FILL_BITS, MILLION, PAGE_ROWS
from openattn_plugin.ops.layout import Layout

_MOST_STRATA = 32
_STRATUM_ROWS = 4096
_STRATUM_ALLOWANCE = 40  # With fewer rows to choose, a stratum's best would stray too far from the head's.


def count_strata(layout: Layout) -> int:
    allowance = layout.fitted_rows * layout.millionths // MILLION
    most = min(layout.fitted_rows // _STRATUM_ROWS, allowance // _STRATUM_ALLOWANCE, _MOST_STRATA)
    return 1 << max(most.bit_length() - 1, 0)


def _reverse_bits(x: Tensor) -> Tensor:
    x = (x & 7) << 3 | (x >> 3 & 7)
    return (x & 9) << 2 | (x & 18) | (x >> 2 & 9)


def place_in_page(rank: Tensor, cluster: Tensor) -> Tensor:
    """For a cluster's member of this rank. Members go to the strata in turn, however many strata there are."""
    return _reverse_bits(rank + cluster)


def rank_in_page(place: Tensor, cluster: Tensor) -> Tensor:
    return (_reverse_bits(place) - cluster) % PAGE_ROWS


def is_filled(place: Tensor, record: Tensor) -> Tensor:
    return rank_in_page(place, record >> FILL_BITS) < record % 2**FILL_BITS


def page_records(counts: Tensor, pages: int) -> tuple[Tensor, Tensor]:
    """The first `pages` records (batch, heads, pages), with 0 for an unused page, and each cluster's first page."""
    spans = (counts + PAGE_ROWS - 1) // PAGE_ROWS
    ends = spans.cumsum(-1, dtype=torch.int32)
    page = torch.arange(pages, dtype=torch.int32, device=ends.device).repeat(*ends.shape[:2], 1)
    owners, first_pages = torch.searchsorted(ends, page, right=True).clamp(max=ends.shape[-1] - 1), ends - spans
    fills = (counts.gather(-1, owners) - (page - first_pages.gather(-1, owners)) * PAGE_ROWS).clamp(max=PAGE_ROWS)
    return ((owners << FILL_BITS) + fills).where(fills > 0, 0), first_pages
