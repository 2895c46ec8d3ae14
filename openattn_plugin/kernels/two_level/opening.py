"""A step's second kernel: which clusters open, and the list of their pages, the nearest cluster's first.

Bound by latency. A program ranks a few of a head's clusters against all. Those that open are the first in that order,
so it knows where their pages go in the list without hearing from the other programs.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels import constants
from openattn_plugin.kernels.addressing import MILLION, load_layout, locate
from openattn_plugin.kernels.pdl import wait_for_previous
from openattn_plugin.kernels.softmax import NO_LOGIT
from openattn_plugin.kernels.two_level.records import (
    ALLOWANCE,
    COUNTERS,
    DEVIATION,
    FILL_BITS,
    MEAN,
    NORMALISER,
    NUM_FIXED,
    NUM_VALID,
    OPENED_PAGES,
    OPENED_TOKENS,
    OUTLIERS,
    PAGE_SIZE,
    RECORD_BITS,
    USED_CLUSTERS,
    logit_pointers,
    term_pointers,
)
from openattn_plugin.kernels.two_level.summaries import CLUSTER_TILE
from sparseattn_core.jit import with_fp_fusion

_LEAST_SPREAD = tl.constexpr(constants.LEAST_SPREAD)
_PAGES, _MAX_PARTIALS = tl.constexpr(64), tl.constexpr(16)


@triton.jit
def _normalisers(partials, head, num_clusters, num_partials, GROUP: tl.constexpr, LANES: tl.constexpr):
    """Each query's log-sum-exp, from the first kernel's partial results. A spare lane's is infinite, and never best."""
    _, denominators, maxima = partials
    number, lane = tl.arange(0, _MAX_PARTIALS)[:, None], tl.arange(0, LANES)
    place = (head * GROUP + lane[None, :]) * num_partials + number
    is_used = (number <= tl.cdiv(num_clusters, CLUSTER_TILE)) & (lane[None, :] < GROUP)
    running_max = tl.load(maxima + place, is_used, other=NO_LOGIT)
    denominator = tl.load(denominators + place, is_used, other=0.0)
    highest = tl.max(running_max, 0)
    normaliser = highest + tl.log(tl.maximum(tl.sum(denominator * tl.exp(running_max - highest[None, :]), 0), 1.0))
    return tl.where(lane < GROUP, normaliser, float("inf"))


@with_fp_fusion
@triton.jit(do_not_specialize=["num_clusters", "num_pages", "num_partials", "max_chosen"])
def open_kernel(
    slots, layouts, counts, used_clusters, first_pages, logits, partials, terms, page_lists, counters,
    sigmas, most_opened, num_clusters, num_pages, num_partials, max_chosen,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, CLUSTERS: tl.constexpr, RANKED: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    head, cluster = tl.program_id(1).to(tl.int64), tl.arange(0, CLUSTERS)
    ranked, is_cluster = tl.program_id(0) * RANKED + tl.arange(0, RANKED), cluster < num_clusters
    slot, _, index_head = locate(slots, head, KV_HEADS)
    millionths, _, _, _, _ = load_layout(layouts, slot)
    counts, counters = counts + index_head * num_clusters, counters + head * COUNTERS
    in_use, sizes = tl.load(used_clusters + index_head), tl.load(counts + cluster, is_cluster, other=0)
    ranked_sizes = tl.load(counts + ranked, ranked < num_clusters, other=0)
    first_page = tl.load(first_pages + index_head * num_clusters + ranked, ranked < num_clusters, other=0)
    num_members = tl.sum(sizes, 0)

    wait_for_previous(USE_PDL)
    num_fixed, is_logit = tl.load(counters + NUM_FIXED), is_cluster[:, None]
    means = tl.load(logit_pointers(logits, head, MEAN, cluster, num_clusters, LANES), is_logit, other=0.0)
    spreads = tl.load(logit_pointers(logits, head, DEVIATION, cluster, num_clusters, LANES), is_logit, other=0.0)
    normaliser, num_valid = (
        _normalisers(partials, head, num_clusters, num_partials, GROUP, LANES),
        num_fixed + num_members,
    )
    allowance = (num_valid.to(tl.int64) * millionths // MILLION).to(tl.int32) - num_fixed - (3 * in_use + 1) // 2
    allowance = tl.minimum(tl.maximum(allowance, 0), max_chosen)
    margins = means + (tl.log(tl.maximum(allowance, 1).to(tl.float32)) - normaliser)[None, :]
    nearness = tl.max(margins / (spreads + _LEAST_SPREAD), 1)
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
