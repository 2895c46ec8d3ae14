"""The first level: each cluster's logits, which clusters open, and the list of their pages.

Bound by latency. A program takes one head. What one stage leaves for the next is in memory, behind a barrier, since no
tile holds every cluster's summary.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.shapes import MILLION, load_layout
from openattn_plugin.kernels.two_level.records import (
    ALLOWANCE,
    CENTRE,
    CLUSTER_TILE,
    DEVIATION,
    EDGE_TILE,
    FILL_BITS,
    FIXED,
    LISTED,
    MEAN,
    NO_LOGIT,
    OPENED,
    PLAN_SIZE,
    REAL,
    RECORD_BITS,
    edge_rows,
    load_queries,
    load_rows,
    load_summary,
    logit_places,
)
from openattn_plugin.ops.two_level import selection

_LEAST_SPREAD = tl.constexpr(selection.LEAST_SPREAD)
_RIVALS, _PAGES = tl.constexpr(32), tl.constexpr(2048)


@triton.jit
def _add_logits(peak, total, logits):
    new_peak = tl.maximum(peak, tl.max(logits, 0))
    return new_peak, total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak[None, :]), 0)


@triton.jit(do_not_specialize=["clusters", "pool", "most_sinks", "most_chosen"])
def open_kernel(
    q, keys, length, is_real, layouts, sinks, counts, summaries, pages, logits, normalisers, nearness, listed, plans,
    scale, sigmas, most_opened, capacity, real_stride, clusters, pool, most_sinks, most_chosen,
    HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr, CLUSTERS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0).to(tl.int64)
    sequence, queries = head // HEADS, load_queries(q, head, 0, SIZE, SIZE, GROUP, LANES)
    millionths, own_clusters, _, recent, first_member = load_layout(layouts, sequence)
    counts, nearness = counts + head * clusters, nearness + head * clusters
    sinks, is_real = sinks + sequence * most_sinks, is_real + sequence * real_stride

    peak, total = tl.full([LANES], NO_LOGIT, tl.float32), tl.zeros([LANES], tl.float32)
    squares = queries.to(tl.float32) * scale * queries.to(tl.float32) * scale
    for start in range(0, clusters, CLUSTER_TILE):
        tile = start + tl.arange(0, CLUSTER_TILE)
        sizes, is_cluster = tl.load(counts + tile, tile < clusters, other=0)[:, None], tile[:, None] < clusters
        centre_logits = tl.dot(load_summary(summaries, head, CENTRE, tile, clusters, SIZE), queries) * scale
        mean_logits = tl.dot(load_summary(summaries, head, MEAN, tile, clusters, SIZE), queries) * scale
        deviations = load_summary(summaries, head, DEVIATION, tile, clusters, SIZE).to(tl.float32)
        spreads = tl.sqrt(tl.dot(deviations * deviations, squares))
        tl.store(logit_places(logits, head, CENTRE, tile, clusters, LANES), centre_logits, is_cluster)
        tl.store(logit_places(logits, head, MEAN, tile, clusters, LANES), mean_logits, is_cluster)
        tl.store(logit_places(logits, head, DEVIATION, tile, clusters, LANES), spreads, is_cluster)
        weighed = tl.where(sizes > 0, mean_logits + tl.log(tl.maximum(sizes, 1).to(tl.float32)), NO_LOGIT)
        peak, total = _add_logits(peak, total, weighed)
    fixed = 0
    for start in tl.range(0, most_sinks + recent, EDGE_TILE, num_stages=1):
        rows = edge_rows(start, sinks, most_sinks, is_real, tl.load(length), recent, first_member)
        edge_logits = tl.dot(load_rows(keys + head * capacity * SIZE, rows, SIZE), queries) * scale
        peak, total = _add_logits(peak, total, tl.where(rows[:, None] >= 0, edge_logits, NO_LOGIT))
        fixed += tl.sum((rows >= 0).to(tl.int32), 0)
    lane, normaliser = tl.arange(0, LANES), peak + tl.log(total)
    tl.store(normalisers + head * LANES + lane, normaliser)
    tl.debug_barrier()

    cluster = tl.arange(0, CLUSTERS)
    count, is_listed = tl.load(counts + cluster, cluster < clusters, other=0), cluster[:, None] < clusters
    real = fixed + tl.sum(count, 0)
    allowance = (real.to(tl.int64) * millionths // MILLION).to(tl.int32) - fixed - (3 * own_clusters + 1) // 2
    allowance = tl.minimum(tl.maximum(allowance, 0), most_chosen)
    margins = tl.load(logit_places(logits, head, MEAN, cluster, clusters, LANES), is_listed, other=0.0)
    margins += (tl.log(tl.maximum(allowance, 1).to(tl.float32)) - normaliser)[None, :]
    margins /= tl.load(logit_places(logits, head, DEVIATION, cluster, clusters, LANES), is_listed, 0.0) + _LEAST_SPREAD
    near = tl.max(tl.where(lane[None, :] < GROUP, margins, float("-inf")), 1)
    tl.store(nearness + cluster, near, cluster < clusters)
    tl.debug_barrier()

    befores = tl.zeros([_RIVALS, CLUSTERS], tl.int32)
    for start in tl.range(0, clusters, _RIVALS, num_stages=1):
        rival = start + tl.arange(0, _RIVALS)
        is_nearer = tl.load(nearness + rival, rival < clusters, other=0.0)[:, None] > near[None, :]
        befores += tl.where(is_nearer, tl.load(counts + rival, rival < clusters, other=0)[:, None], 0)
    before = tl.sum(befores, 0)
    is_open = ((near > -sigmas) & (before + count / 2 < most_opened * real)) | (before < 2 * allowance)

    found = 0
    for start in tl.range(0, pool, _PAGES, num_stages=1):
        page = start + tl.arange(0, _PAGES)
        record = tl.load(pages + head * pool + page, page < pool, other=0).to(tl.int32)
        is_taken = tl.gather(is_open.to(tl.int32), record >> FILL_BITS, 0) & (record > 0).to(tl.int32)
        tl.store(listed + head * pool + found + tl.cumsum(is_taken, 0) - 1, page << RECORD_BITS | record, is_taken != 0)
        found += tl.sum(is_taken, 0)
    plan = plans + head * PLAN_SIZE
    tl.store(plan + LISTED, found)
    tl.store(plan + ALLOWANCE, allowance)
    tl.store(plan + FIXED, fixed)
    tl.store(plan + OPENED, tl.sum(tl.where(is_open, count, 0), 0))
    tl.store(plan + REAL, real)
