"""The first level: which clusters open, and the list of their pages, the nearest cluster's first.

Bound by latency. A program ranks a few of a head's clusters against all. Those that open are the first in that order,
so it knows where their pages go in the list without hearing from the others.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels import constants
from openattn_plugin.kernels.chaining import wait_for_previous
from openattn_plugin.kernels.parts import NO_LOGIT
from openattn_plugin.kernels.shapes import MILLION, load_layout
from openattn_plugin.kernels.two_level.records import (
    ALLOWANCE,
    DEVIATION,
    FILL_BITS,
    FIXED,
    IN_USE,
    LISTED,
    MEAN,
    NORMALISER,
    OPENED,
    PAGE_ROWS,
    PLAN_SIZE,
    REAL,
    RECORD_BITS,
    STRAYS,
    logit_places,
    term_places,
)
from openattn_plugin.kernels.two_level.summaries import CLUSTER_TILE
from sparseattn_core.jit import with_fp_fusion

_LEAST_SPREAD = tl.constexpr(constants.LEAST_SPREAD)
_PAGES, _MOST_PARTS = tl.constexpr(64), tl.constexpr(16)


@triton.jit
def _normalisers(totals, peaks, head, clusters, parts, GROUP: tl.constexpr, LANES: tl.constexpr):
    """From the edge rows and the proxies. A spare lane's is infinite, so that it is never the best."""
    part, lane = tl.arange(0, _MOST_PARTS)[:, None], tl.arange(0, LANES)
    own = (head * GROUP + lane[None, :]) * parts + part
    is_part = (part <= tl.cdiv(clusters, CLUSTER_TILE)) & (lane[None, :] < GROUP)
    peak, total = tl.load(peaks + own, is_part, other=NO_LOGIT), tl.load(totals + own, is_part, other=0.0)
    highest = tl.max(peak, 0)
    normaliser = highest + tl.log(tl.maximum(tl.sum(total * tl.exp(peak - highest[None, :]), 0), 1.0))
    return tl.where(lane < GROUP, normaliser, float("inf"))


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters", "pool", "parts", "most_chosen"])
def open_kernel(
    layouts, counts, used_clusters, first_pages, logits, totals, peaks, terms, listed, plans, grown_length,
    sigmas, most_opened, clusters, pool, parts, most_chosen,
    HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, CLUSTERS: tl.constexpr, OWN: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    head, cluster = tl.program_id(1).to(tl.int64), tl.arange(0, CLUSTERS)
    own, plan, is_cluster = tl.program_id(0) * OWN + tl.arange(0, OWN), plans + head * PLAN_SIZE, cluster < clusters
    millionths, _, _, _, _ = load_layout(layouts, head // HEADS)
    in_use, count = tl.load(used_clusters + head), tl.load(counts + head * clusters + cluster, is_cluster, other=0)
    own_count = tl.load(counts + head * clusters + own, own < clusters, other=0)
    first_page, members = tl.load(first_pages + head * clusters + own, own < clusters, other=0), tl.sum(count, 0)

    wait_for_previous(CHAINED)
    fixed = tl.load(plan + FIXED)
    means = tl.load(logit_places(logits, head, MEAN, cluster, clusters, LANES), is_cluster[:, None], other=0.0)
    spreads = tl.load(logit_places(logits, head, DEVIATION, cluster, clusters, LANES), is_cluster[:, None], other=0.0)
    normaliser, real = _normalisers(totals, peaks, head, clusters, parts, GROUP, LANES), fixed + members
    allowance = (real.to(tl.int64) * millionths // MILLION).to(tl.int32) - fixed - (3 * in_use + 1) // 2
    allowance = tl.minimum(tl.maximum(allowance, 0), most_chosen)
    margins = means + (tl.log(tl.maximum(allowance, 1).to(tl.float32)) - normaliser)[None, :]
    near = tl.max(margins / (spreads + _LEAST_SPREAD), 1)
    # Without NaN, and with ties going to the earlier cluster, the order is total, and the list has no holes.
    near = tl.where(cluster == STRAYS, float("inf"), tl.where(near == near, near, float("-inf")))
    own_near = tl.gather(near, own, 0)
    is_tied = (near[None, :] == own_near[:, None]) & (cluster[None, :] < own[:, None])
    is_before = (near[None, :] > own_near[:, None]) | is_tied
    before = tl.sum(tl.where(is_before, count[None, :], 0), 1)
    place = tl.sum(tl.where(is_before, tl.cdiv(count, PAGE_ROWS)[None, :], 0), 1)
    is_open = ((own_near > -sigmas) & (before + own_count / 2 < most_opened * real)) | (before < 2 * allowance)
    opened = tl.where(is_open, own_count, 0)

    for start in tl.range(0, tl.cdiv(tl.max(opened, 0), PAGE_ROWS), _PAGES, num_stages=1):
        page = start + tl.arange(0, _PAGES)[None, :]
        fill = tl.minimum(opened[:, None] - page * PAGE_ROWS, PAGE_ROWS)
        entry = (first_page[:, None] + page) << RECORD_BITS | own[:, None] << FILL_BITS | fill
        tl.store(listed + head * pool + place[:, None] + page, entry, fill > 0)
    tl.atomic_add(plan + LISTED, tl.sum(tl.cdiv(opened, PAGE_ROWS), 0), sem="relaxed")
    tl.atomic_add(plan + OPENED, tl.sum(opened, 0), sem="relaxed")
    if tl.program_id(0) == 0:
        tl.store(term_places(terms, head, NORMALISER, LANES), normaliser)
        tl.store(plan + ALLOWANCE, allowance)
        tl.store(plan + REAL, real)
        tl.store(plan + IN_USE, in_use)
        if grown_length is not None:  # Nothing reads the length now.
            tl.atomic_add(grown_length, 1, head == 0, sem="relaxed")
