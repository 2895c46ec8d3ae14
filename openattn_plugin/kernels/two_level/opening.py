"""A step's second kernel: which clusters open, and the list of their pages, the nearest cluster's first.

Bound by latency. A program ranks a few of a head's clusters against all. Those that open are the first in that order,
so it knows where their pages go in the list without hearing from the other programs.

A head's last programs each weigh a tile of its proxies instead, since those too need the queries' normalisers.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels import constants
from openattn_plugin.kernels.addressing import MILLION, load_layout, locate
from openattn_plugin.kernels.pdl import wait_for_previous
from openattn_plugin.kernels.softmax import NO_LOGIT, store_partial
from openattn_plugin.kernels.two_level.proxies import weigh_proxies
from openattn_plugin.kernels.two_level.records import (
    ALLOWANCE,
    CLUSTER_TILE,
    COUNTERS,
    DEVIATION,
    FILL_BITS,
    LEAST_SPREAD,
    MEAN,
    MEAN_VALUE,
    NORMALISER,
    NUM_FIXED,
    NUM_VALID,
    OPENED_PAGES,
    OPENED_TOKENS,
    OUTLIERS,
    PAGE_SIZE,
    PROXY,
    RECORD_BITS,
    USED_CLUSTERS,
    direction_pointers,
    logit_pointers,
    term_pointers,
)
from sparseattn_core.jit import with_fp_fusion

_OPENING_SHARE, _CUTOFF_SHARE = tl.constexpr(constants.OPENING_SHARE), tl.constexpr(constants.CUTOFF_SHARE)
_PAGES = tl.constexpr(64)


@triton.jit
def _load_logits(logits, head, cluster, num_clusters, LANES: tl.constexpr):
    is_cluster = cluster[:, None] < num_clusters
    means = tl.load(logit_pointers(logits, head, MEAN, cluster, num_clusters, LANES), is_cluster, other=0.0)
    return means, tl.load(logit_pointers(logits, head, DEVIATION, cluster, num_clusters, LANES), is_cluster, other=0.0)


@triton.jit
def _normalisers(means, sizes, partials, head, num_partials, GROUP: tl.constexpr):
    """Each query's log-sum-exp over its fixed tokens and its clusters' means, and the clusters' share of that."""
    _, denominators, maxima = partials
    lane = tl.arange(0, means.shape[1])
    fixed_max = tl.load(maxima + (head * GROUP + lane) * num_partials, lane < GROUP, other=0.0)
    in_fixed = tl.load(denominators + (head * GROUP + lane) * num_partials, lane < GROUP, other=0.0)
    means = tl.where(sizes[:, None] > 0, means, NO_LOGIT)
    highest = tl.maximum(fixed_max, tl.max(means, 0))
    in_clusters = tl.sum(sizes[:, None] * tl.exp(means - highest[None, :]), 0)
    whole = tl.maximum(in_fixed * tl.exp(fixed_max - highest) + in_clusters, 1.0)
    return highest + tl.log(whole), tl.where(lane < GROUP, in_clusters / whole, 0.0)


@triton.jit
def _allowance(counters, num_members, millionths, in_use, max_chosen):
    """The tokens that may be chosen, and all the valid ones."""
    num_fixed = tl.load(counters + NUM_FIXED)
    num_valid = num_fixed + num_members
    allowance = (num_valid.to(tl.int64) * millionths // MILLION).to(tl.int32) - num_fixed - (3 * in_use + 1) // 2
    return tl.minimum(tl.maximum(allowance, 0), max_chosen), num_valid


@triton.jit
def _level(share, allowance, least_weight):
    return tl.log(tl.maximum(1.0 / tl.maximum(allowance, 1) * share, tl.maximum(least_weight, 1e-30)))


@with_fp_fusion
@triton.jit(do_not_specialize=["num_clusters", "num_pages", "num_partials", "max_chosen"])
def open_kernel(
    slots, layouts, counts, used_clusters, first_pages, summaries, logits, directions, partials, terms, page_lists,
    counters, sigmas, most_opened, least_weight, num_clusters, num_pages, num_partials, max_chosen,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, HEAD_DIM: tl.constexpr, CLUSTERS: tl.constexpr,
    RANKED: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    head, cluster = tl.program_id(1).to(tl.int64), tl.arange(0, CLUSTERS)
    slot, _, index_head = locate(slots, head, KV_HEADS)
    millionths, _, _, _, _ = load_layout(layouts, slot)
    counts, counters = counts + index_head * num_clusters, counters + head * COUNTERS
    in_use, sizes = tl.load(used_clusters + index_head), tl.load(counts + cluster, cluster < num_clusters, other=0)
    num_members, tile = tl.sum(sizes, 0), tl.program_id(0) - tl.cdiv(num_clusters, RANKED)

    if tile >= 0:
        own, coordinate = tile * CLUSTER_TILE + tl.arange(0, CLUSTER_TILE), tl.arange(0, HEAD_DIM)
        own_sizes = tl.load(counts + own, own < num_clusters, other=0)[:, None]
        vectors = summaries + ((index_head * 4 + MEAN_VALUE) * num_clusters + own[:, None]) * HEAD_DIM
        mean_values = tl.load(vectors + coordinate, own[:, None] < tl.maximum(in_use, 1), other=0.0)

        wait_for_previous(USE_PDL)
        means, spreads = _load_logits(logits, head, cluster, num_clusters, LANES)
        own_means, own_spreads = _load_logits(logits, head, own, num_clusters, LANES)
        direction = tl.load(direction_pointers(directions, head, coordinate, HEAD_DIM, LANES))
        allowance, num_valid = _allowance(counters, num_members, millionths, in_use, max_chosen)
        normaliser, shares = _normalisers(means, sizes, partials, head, num_partials, GROUP)
        cutoff = normaliser + _level(tl.max(shares, 0) * _CUTOFF_SHARE, allowance, least_weight)
        variance = tl.sum(sizes[:, None] * spreads * spreads, 0) / tl.maximum(num_members, 1)
        proxies, partial = weigh_proxies(own_means, own_spreads, own_sizes, cutoff, variance, mean_values, direction)
        tl.store(logit_pointers(logits, head, PROXY, own, num_clusters, LANES), proxies, own[:, None] < num_clusters)
        store_partial(partials, partial, head, 1 + tile, num_partials, GROUP)
    else:
        ranked = tl.program_id(0) * RANKED + tl.arange(0, RANKED)
        ranked_sizes = tl.load(counts + ranked, ranked < num_clusters, other=0)
        first_page = tl.load(first_pages + index_head * num_clusters + ranked, ranked < num_clusters, other=0)

        wait_for_previous(USE_PDL)
        means, spreads = _load_logits(logits, head, cluster, num_clusters, LANES)
        allowance, num_valid = _allowance(counters, num_members, millionths, in_use, max_chosen)
        normaliser, shares = _normalisers(means, sizes, partials, head, num_partials, GROUP)
        normaliser = tl.where(tl.arange(0, LANES) < GROUP, normaliser, float("inf"))  # A spare lane is never the best.
        margins = means - (normaliser + _level(_OPENING_SHARE, allowance, least_weight))[None, :]
        nearness = tl.max(margins / (spreads + LEAST_SPREAD), 1)
        # Without NaN, and with ties going to the earlier cluster, the order is total, and the list has no holes.
        nearness = tl.where(cluster == OUTLIERS, float("inf"), tl.where(nearness == nearness, nearness, float("-inf")))
        ranked_nearness = tl.gather(nearness, ranked, 0)
        is_tied = (nearness[None, :] == ranked_nearness[:, None]) & (cluster[None, :] < ranked[:, None])
        is_before = (nearness[None, :] > ranked_nearness[:, None]) | is_tied
        tokens_before = tl.sum(tl.where(is_before, sizes[None, :], 0), 1)
        pages_before = tl.sum(tl.where(is_before, tl.cdiv(sizes, PAGE_SIZE)[None, :], 0), 1)
        is_needed = (ranked_nearness > -sigmas) & (tokens_before + ranked_sizes / 2 < most_opened * num_valid)
        opened = tl.where(is_needed | (tokens_before < 2 * allowance), ranked_sizes, 0)

        for start in tl.range(0, tl.cdiv(tl.max(opened, 0), PAGE_SIZE), _PAGES, num_stages=1):
            page = start + tl.arange(0, _PAGES)[None, :]
            fill = tl.minimum(opened[:, None] - page * PAGE_SIZE, PAGE_SIZE)
            entry = (first_page[:, None] + page) << RECORD_BITS | ranked[:, None] << FILL_BITS | fill
            tl.store(page_lists + head * num_pages + pages_before[:, None] + page, entry, fill > 0)
        tl.atomic_add(counters + OPENED_PAGES, tl.sum(tl.cdiv(opened, PAGE_SIZE), 0), sem="relaxed")
        tl.atomic_add(counters + OPENED_TOKENS, tl.sum(opened, 0), sem="relaxed")
        if tl.program_id(0) == 0:
            tl.store(term_pointers(terms, head, NORMALISER, LANES), normaliser)
            tl.store(counters + ALLOWANCE, allowance)
            tl.store(counters + NUM_VALID, num_valid)
            tl.store(counters + USED_CLUSTERS, in_use)
