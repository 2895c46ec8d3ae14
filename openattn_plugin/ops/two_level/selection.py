"""Which clusters a KV head opens and which of their rows it reads, in PyTorch.

Queries are (batch, KV heads, group, head size), and include the softmax's scale. A group's queries are compared by
their logits less their normalisers, which are estimated from the edge rows and the clusters' means. No shape depends
on a value, so nothing synchronises: every page is scanned here, and those that aren't opened are then left out.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from openattn_plugin.kernels.constants import (
    CODE_LIMIT,
    FILL_BITS,
    LEAST_SPREAD,
    NO_SCORE,
    PAGE_ROWS,
    QUERY_LIMIT,
    STRAYS,
)
from openattn_plugin.ops.gathering import Selection
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.two_level.pages import is_filled

if TYPE_CHECKING:
    from openattn_plugin.ops.two_level.index import PagedIndex


def open_clusters(
    margins: Tensor, spreads: Tensor, counts: Tensor, allowance: Tensor, real_rows: Tensor, settings: Settings
) -> Tensor:
    """bool (batch, KV heads, clusters), from each query's mean logits less its normaliser, and their deviations.

    With room for E exact rows, a row is worth reading if it has 1/E of a query's weight. Clusters rank by how many
    deviations from that their mean is. They open until they hold 2E rows, and then for as long as they are near enough.
    """
    nearness = ((margins + allowance.clamp(min=1).log()[..., None]) / (spreads + LEAST_SPREAD)).amax(2)
    nearness[..., STRAYS] = torch.inf
    order = nearness.argsort(dim=-1, descending=True, stable=True)
    before = order.scatter(-1, order, counts.gather(-1, order).cumsum(-1)) - counts
    is_needed = (nearness > -settings.opening_sigmas) & (before + counts / 2 < settings.most_opened * real_rows)
    return is_needed | (before < 2 * allowance)


def scan_pages(q: Tensor, weights: Tensor, index: "PagedIndex", pages: int) -> Tensor:
    """(batch, KV heads, group, pages, page rows): each row's logit less that of its cluster's centre, roughly."""
    q = q / weights[:, :, None]
    unit = (q.abs().amax(-1, keepdim=True) / QUERY_LIMIT).clamp(min=1e-30)
    low, high = (q / unit).round().chunk(2, dim=-1)
    codes, steps = index.codes[:, :, : pages * PAGE_ROWS], index.steps[:, :, None, : pages * PAGE_ROWS]
    digits = low @ (codes & 15).to(q.dtype).mT + high @ (codes >> 4).to(q.dtype).mT
    digits += (high / 2 - CODE_LIMIT * low).sum(-1, keepdim=True)
    return (digits * steps * unit).unflatten(-1, (-1, PAGE_ROWS))


def ranked_scores(scores: Tensor) -> Tensor:
    """Integers in the order of the scores as float16, which is how the kernel keeps them."""
    bits = scores.nan_to_num(0).clamp(-60_000, 60_000).half().view(torch.int16).int()
    return bits ^ (bits >> 15 & 0x7FFF)


def best_rows(scores: Tensor, index: "PagedIndex", records: Tensor, allowance: Tensor) -> Selection:
    """Each stratum's rows whose `scores` (batch, KV heads, pages, page rows) beat the first that its share excludes.

    The record of a page that isn't opened is 0.
    """
    batch, kv_heads, pages, _ = scores.shape
    strata, place = index.layouts[:, 2, None, None], torch.arange(PAGE_ROWS, dtype=torch.int32, device=scores.device)
    ranks = ranked_scores(scores).where(is_filled(place, records.int()[..., None]), NO_SCORE)
    # One sort ranks every stratum of every head.
    groups = torch.arange(batch * kv_heads, device=scores.device).view(batch, kv_heads, 1, 1) * PAGE_ROWS
    sort_keys = ((groups + (place * strata // PAGE_ROWS)[..., None, :]) << 16) - NO_SCORE - ranks
    order = sort_keys.flatten().argsort(stable=True).view(batch, kv_heads, -1) % (pages * PAGE_ROWS)
    ranked = ranks.flatten(2).gather(-1, order)

    slot, size = torch.arange(index.most_chosen, device=scores.device), pages * PAGE_ROWS // strata
    stratum, rank = slot % strata, slot // strata
    share = (allowance - stratum + strata - 1) // strata
    threshold = ranked.gather(-1, stratum * size + share.minimum(size - 1)).where(share < size, NO_SCORE)
    places = (stratum * size + rank.minimum(size - 1)).expand_as(share)
    is_chosen = (ranked.gather(-1, places) > threshold) & (rank < size)

    slots = order.gather(-1, places)
    owners = records.gather(-1, slots // PAGE_ROWS) >> FILL_BITS
    return Selection(index.positions.gather(-1, slots).where(is_chosen, -1), owners.where(is_chosen, -1))
