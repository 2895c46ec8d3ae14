"""Which clusters a KV head opens and which of their tokens it reads, in PyTorch.

Queries are (batch, KV heads, group, head dim), and include the softmax's scale. A group's queries are compared by
their logits less their normalisers, which are estimated from the fixed tokens and the clusters' means. Off the
CPU no shape depends on a value, so nothing synchronises: every page is scanned, and those that aren't opened left out.
"""

import torch
from torch import Tensor

from openattn_plugin.cluster_index.gathering import Selection
from openattn_plugin.cluster_index.two_level.pages import is_filled, page_records
from openattn_plugin.cluster_index.two_level.tables import TwoLevelTables
from openattn_plugin.kernels.constants import (
    CODE_LIMIT,
    CUTOFF_SHARE,
    FILL_BITS,
    LEAST_SPREAD,
    MILLION,
    NO_SCORE,
    OPENING_SHARE,
    OUTLIERS,
    PAGE_SIZE,
    QUERY_LIMIT,
)
from openattn_plugin.kernels.scores import least_score, ranked_scores
from openattn_plugin.settings import Settings


def weight_levels(clusters_weights: Tensor, allowance: Tensor, least_weight: float) -> tuple[Tensor, Tensor]:
    """The logs of two shares of a query's weight, each (batch, KV heads, 1, 1).

    From the first on a token may be worth reading. The second is the cutoff: what the lightest token that is read is
    expected to have. `clusters_weights` (batch, KV heads, group, 1) is each query's share in all its clusters.
    """
    each = 1 / allowance.clamp(min=1)[..., None].to(clusters_weights.dtype)
    levels = OPENING_SHARE * each, CUTOFF_SHARE * clusters_weights.amax(2, keepdim=True) * each
    worthwhile, cutoff = (level.clamp(min=max(least_weight, 1e-30)).log() for level in levels)
    return worthwhile, cutoff


def open_clusters(
    margins: Tensor, spreads: Tensor, counts: Tensor, allowance: Tensor, num_valid: Tensor, settings: Settings
) -> Tensor:
    """bool (batch, KV heads, clusters), from how far each query's mean logits are above a worthwhile token's.

    Clusters rank by that margin in deviations. With room for E exact tokens, they open until they hold 2E, and then
    while they are near enough.
    """
    nearness = (margins / (spreads + LEAST_SPREAD)).amax(2)
    nearness[..., OUTLIERS] = torch.inf
    order = nearness.argsort(dim=-1, descending=True, stable=True)
    before = order.scatter(-1, order, counts.gather(-1, order).cumsum(-1)) - counts
    is_needed = (nearness > -settings.opening_sigmas) & (before + counts / 2 < settings.most_opened * num_valid)
    return is_needed | (before < 2 * allowance)


def list_pages(index: TwoLevelTables, is_open: Tensor, seq_len: int) -> tuple[Tensor, Tensor]:
    """The pages to scan (batch, KV heads, pages), the opened ones first, and their records, with 0 for the others."""
    records, _ = page_records(index.counts, min(seq_len // PAGE_SIZE + is_open.shape[-1], index.num_pages))
    records *= is_open.gather(-1, records >> FILL_BITS)
    count = max(int((records > 0).sum(-1).max()), 1) if records.is_cpu else None
    pages = (records == 0).byte().argsort(stable=True)[..., :count]
    return pages, records.gather(-1, pages)


def scan_pages(q: Tensor, index: TwoLevelTables, pages: Tensor) -> Tensor:
    """(batch, KV heads, group, pages, page size): each token's logit less that of its cluster's centre, roughly."""
    q = q / index.codebook.weights[:, :, None]
    query_scale = (q.abs().amax(-1, keepdim=True) / QUERY_LIMIT).clamp(min=1e-30)
    low, high = (q / query_scale).round().chunk(2, dim=-1)
    first_pages = torch.arange(pages.shape[:2].numel(), device=q.device).view(*pages.shape[:2], 1) * index.num_pages
    codes, code_scales = (
        x.view(-1, PAGE_SIZE * width).index_select(0, (first_pages + pages).flatten()).view(*pages.shape[:2], -1, width)
        for x, width in ((index.codes, low.shape[-1]), (index.code_scales, 1))
    )
    products = low @ (codes & 15).to(q.dtype).mT + high @ (codes >> 4).to(q.dtype).mT
    products += (high / 2 - CODE_LIMIT * low).sum(-1, keepdim=True)
    return (products * code_scales.mT * query_scale).unflatten(-1, (-1, PAGE_SIZE))


def best_tokens(
    scores: Tensor, index: TwoLevelTables, pages: Tensor, records: Tensor, allowance: Tensor, least_weight: float
) -> Selection:
    """Each split's share of the allowance, by `scores` (batch, KV heads, pages, page size). Ties may be left out.

    `least_weight` doesn't hold for a sequence that is read whole.
    """
    batch_size, num_kv_heads, num_pages, _ = scores.shape
    num_splits, place = (
        index.layouts[:, 2, None, None],
        torch.arange(PAGE_SIZE, dtype=torch.int32, device=scores.device),
    )
    ranks = ranked_scores(scores).where(is_filled(place, records.int()[..., None]), NO_SCORE)
    # One sort ranks every split of every head.
    groups = (
        torch.arange(batch_size * num_kv_heads, device=scores.device).view(batch_size, num_kv_heads, 1, 1) * PAGE_SIZE
    )
    sort_keys = ((groups + (place * num_splits // PAGE_SIZE)[..., None, :]) << 16) - NO_SCORE - ranks
    order = sort_keys.flatten().argsort(stable=True).view(batch_size, num_kv_heads, -1) % (num_pages * PAGE_SIZE)
    ranked = ranks.flatten(2).gather(-1, order)

    item, split_len = torch.arange(index.max_chosen, device=scores.device), num_pages * PAGE_SIZE // num_splits
    split, rank = item % num_splits, item // num_splits
    share = (allowance - split + num_splits - 1) // num_splits
    threshold = ranked.gather(-1, split * split_len + share.minimum(split_len - 1)).where(share < split_len, NO_SCORE)
    floor = torch.where(index.layouts[:, 0, None, None] < MILLION, least_score(least_weight), NO_SCORE)
    threshold = threshold.maximum(floor)
    places = (split * split_len + rank.minimum(split_len - 1)).expand_as(share)
    is_chosen = (ranked.gather(-1, places) > threshold) & (rank < split_len)

    cells = order.gather(-1, places)
    clusters = records.gather(-1, cells // PAGE_SIZE) >> FILL_BITS
    cells = pages.gather(-1, cells // PAGE_SIZE) * PAGE_SIZE + cells % PAGE_SIZE
    return Selection(index.positions.gather(-1, cells).where(is_chosen, -1), clusters.where(is_chosen, -1))
