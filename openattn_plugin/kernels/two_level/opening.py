"""The first level: which clusters open, and the list of their pages.

Bound by latency, so all that it needs is loaded at the start. A program takes one head.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.shapes import MILLION, load_layout
from openattn_plugin.kernels.two_level.parts import NO_LOGIT
from openattn_plugin.kernels.two_level.records import (
    ALLOWANCE,
    DEVIATION,
    FILL_BITS,
    FIXED,
    LISTED,
    MEAN,
    NORMALISER,
    OPENED,
    PLAN_SIZE,
    REAL,
    RECORD_BITS,
    logit_places,
    term_places,
)
from openattn_plugin.kernels.two_level.summaries import CLUSTER_TILE
from openattn_plugin.ops.two_level import codebook, selection

_LEAST_SPREAD, _STRAYS = tl.constexpr(selection.LEAST_SPREAD), tl.constexpr(codebook.STRAYS)
_PAGES, _RIVALS, _MOST_PARTS = tl.constexpr(4096), tl.constexpr(32), tl.constexpr(16)


@triton.jit
def compact(is_taken, COLUMNS: tl.constexpr):
    """A place from 0 on for each taken element, and their number. Counting down columns needs few shuffles."""
    ones = is_taken.to(tl.int32).reshape(is_taken.shape[0] // COLUMNS, COLUMNS)
    heights = tl.sum(ones, 0)
    places = tl.cumsum(ones, 0) + (tl.cumsum(heights, 0) - heights - 1)[None, :]
    return places.reshape(is_taken.shape[0]), tl.sum(heights, 0)


@triton.jit
def _load_records(pages, start, pool):
    page = start + tl.arange(0, _PAGES)
    return tl.load(pages + page, page < pool, other=0).to(tl.int32)


@triton.jit(do_not_specialize=["clusters", "pool", "parts", "most_chosen"])
def open_kernel(
    layouts, counts, used_clusters, pages, logits, totals, peaks, terms, listed, plans,
    sigmas, most_opened, clusters, pool, parts, most_chosen,
    HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, CLUSTERS: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    head, cluster, lane = tl.program_id(0).to(tl.int64), tl.arange(0, CLUSTERS), tl.arange(0, LANES)
    plan, pages, listed = plans + head * PLAN_SIZE, pages + head * pool, listed + head * pool
    millionths, _, _, _, _ = load_layout(layouts, head // HEADS)
    own_clusters = tl.load(used_clusters + head)
    fixed, record, is_cluster = tl.load(plan + FIXED), _load_records(pages, 0, pool), cluster < clusters
    count = tl.load(counts + head * clusters + cluster, is_cluster, other=0)
    means = tl.load(logit_places(logits, head, MEAN, cluster, clusters, LANES), is_cluster[:, None], other=0.0)
    spreads = tl.load(logit_places(logits, head, DEVIATION, cluster, clusters, LANES), is_cluster[:, None], other=0.0)
    part = tl.arange(0, _MOST_PARTS)[:, None]
    own, is_part = (head * GROUP + lane[None, :]) * parts + part, part <= tl.cdiv(clusters, CLUSTER_TILE)
    is_part &= lane[None, :] < GROUP
    peak, total = tl.load(peaks + own, is_part, other=NO_LOGIT), tl.load(totals + own, is_part, other=0.0)

    highest = tl.max(peak, 0)
    normaliser = highest + tl.log(tl.maximum(tl.sum(total * tl.exp(peak - highest[None, :]), 0), 1.0))
    normaliser = tl.where(lane < GROUP, normaliser, float("inf"))  # A spare lane is never the best.
    real = fixed + tl.sum(count, 0)
    allowance = (real.to(tl.int64) * millionths // MILLION).to(tl.int32) - fixed - (3 * own_clusters + 1) // 2
    allowance = tl.minimum(tl.maximum(allowance, 0), most_chosen)
    margins = means + (tl.log(tl.maximum(allowance, 1).to(tl.float32)) - normaliser)[None, :]
    near = tl.where(cluster == _STRAYS, float("inf"), tl.max(margins / (spreads + _LEAST_SPREAD), 1))
    befores = tl.zeros([_RIVALS, CLUSTERS], tl.int32)
    for start in range(0, CLUSTERS, _RIVALS):  # All pairs at once would not fit the registers.
        rival = start + tl.arange(0, _RIVALS)
        befores += tl.where(tl.gather(near, rival, 0)[:, None] > near[None, :], tl.gather(count, rival, 0)[:, None], 0)
    before = tl.sum(befores, 0)
    is_open = ((near > -sigmas) & (before + count / 2 < most_opened * real)) | (before < 2 * allowance)

    found = 0
    for start in tl.range(0, pool, _PAGES, num_stages=1):
        if start > 0:
            record = _load_records(pages, start, pool)
        is_taken = (tl.gather(is_open.to(tl.int32), record >> FILL_BITS, 0) != 0) & (record > 0)
        places, more = compact(is_taken, THREADS)
        tl.store(listed + found + places, (start + tl.arange(0, _PAGES)) << RECORD_BITS | record, is_taken)
        found += more
    tl.store(term_places(terms, head, NORMALISER, LANES), normaliser)
    tl.store(plan + LISTED, found)
    tl.store(plan + ALLOWANCE, allowance)
    tl.store(plan + OPENED, tl.sum(tl.where(is_open, count, 0), 0))
    tl.store(plan + REAL, real)
