"""Which clusters a KV head opens and which of their tokens it reads, in PyTorch.

Queries are (batch, KV heads, group, head dim), and include the softmax's scale. A group's queries are compared by
their logits less their normalisers, which are estimated from the fixed tokens and the clusters' means. No shape
depends on a value, so nothing synchronises: every page is scanned here, and those that aren't opened are left out.
"""

import torch
from torch import Tensor

from openattn_plugin.cluster_index.gathering import Selection
from openattn_plugin.cluster_index.two_level.pages import is_filled
from openattn_plugin.cluster_index.two_level.tables import TwoLevelTables
from openattn_plugin.kernels.constants import (
    CODE_LIMIT,
    FILL_BITS,
    LEAST_SPREAD,
    NO_SCORE,
    OUTLIERS,
    PAGE_SIZE,
    QUERY_LIMIT,
)
from openattn_plugin.settings import Settings


def open_clusters(
    margins: Tensor, spreads: Tensor, counts: Tensor, allowance: Tensor, num_valid: Tensor, settings: Settings
) -> Tensor:
    """bool (batch, KV heads, clusters), from each query's mean logits less its normaliser, and their deviations.

    With room for E exact tokens, a token is worth reading if it has 1/E of a query's weight. Clusters rank by how many
    deviations from that their mean is. They open until they hold 2E tokens, and then while they are near enough.
    """
    nearness = ((margins + allowance.clamp(min=1).log()[..., None]) / (spreads + LEAST_SPREAD)).amax(2)
    nearness[..., OUTLIERS] = torch.inf
    order = nearness.argsort(dim=-1, descending=True, stable=True)
    before = order.scatter(-1, order, counts.gather(-1, order).cumsum(-1)) - counts
    is_needed = (nearness > -settings.opening_sigmas) & (before + counts / 2 < settings.most_opened * num_valid)
    return is_needed | (before < 2 * allowance)


def scan_pages(q: Tensor, index: TwoLevelTables, pages: int) -> Tensor:
    """(batch, KV heads, group, pages, page size): each token's logit less that of its cluster's centre, roughly."""
    q = q / index.codebook.weights[:, :, None]
    query_scale = (q.abs().amax(-1, keepdim=True) / QUERY_LIMIT).clamp(min=1e-30)
    low, high = (q / query_scale).round().chunk(2, dim=-1)
    codes, code_scales = index.codes[:, :, : pages * PAGE_SIZE], index.code_scales[:, :, None, : pages * PAGE_SIZE]
    products = low @ (codes & 15).to(q.dtype).mT + high @ (codes >> 4).to(q.dtype).mT
    products += (high / 2 - CODE_LIMIT * low).sum(-1, keepdim=True)
    return (products * code_scales * query_scale).unflatten(-1, (-1, PAGE_SIZE))


def ranked_scores(scores: Tensor) -> Tensor:
    """Integers in the order of the scores as float16, which is how the kernel keeps them."""
    bits = scores.nan_to_num(0).clamp(-60_000, 60_000).half().view(torch.int16).int()
    return bits ^ (bits >> 15 & 0x7FFF)


def best_tokens(scores: Tensor, index: TwoLevelTables, records: Tensor, allowance: Tensor) -> Selection:
    """Each split's share of the allowance, by `scores` (batch, KV heads, pages, page size). Ties may be left out.

    The record of a page that isn't opened is 0.
    """
    batch_size, num_kv_heads, pages, _ = scores.shape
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
    order = sort_keys.flatten().argsort(stable=True).view(batch_size, num_kv_heads, -1) % (pages * PAGE_SIZE)
    ranked = ranks.flatten(2).gather(-1, order)

    item, split_len = torch.arange(index.max_chosen, device=scores.device), pages * PAGE_SIZE // num_splits
    split, rank = item % num_splits, item // num_splits
    share = (allowance - split + num_splits - 1) // num_splits
    threshold = ranked.gather(-1, split * split_len + share.minimum(split_len - 1)).where(share < split_len, NO_SCORE)
    places = (split * split_len + rank.minimum(split_len - 1)).expand_as(share)
    is_chosen = (ranked.gather(-1, places) > threshold) & (rank < split_len)

    cells = order.gather(-1, places)
    clusters = records.gather(-1, cells // PAGE_SIZE) >> FILL_BITS
    return Selection(index.positions.gather(-1, cells).where(is_chosen, -1), clusters.where(is_chosen, -1))
