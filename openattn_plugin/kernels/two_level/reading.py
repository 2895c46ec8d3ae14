"""Attention in parts, and their merge.

A head's first program takes its edge rows and its proxies. Each other one searches a stratum and reads its best rows,
weighing each by its own weight less its cluster's, since the proxy stands for the whole cluster. A part's total may
therefore be negative. Queries lie along the last axis, which the tensor cores pad less than the first.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.shapes import load_layout
from openattn_plugin.kernels.two_level.records import (
    ALLOWANCE,
    CLUSTER_TILE,
    EDGE_TILE,
    FIXED,
    LISTED,
    MEAN,
    MEAN_VALUE,
    NO_LOGIT,
    OPENED,
    PAGE_BITS,
    PAGE_ROWS,
    PLAN_SIZE,
    REAL,
    edge_rows,
    load_queries,
    load_rows,
    load_summary,
    logit_places,
)
from openattn_plugin.kernels.two_level.search import choose, locate, scan


@triton.jit
def _accumulate(out, total, peak, logits, less, values):
    """Add `values` (rows, head size), weighed by exp(`logits`), less exp(`less`) unless that is None."""
    new_peak = tl.maximum(peak, tl.max(logits if less is None else tl.maximum(logits, less), 0))
    weights, decay = tl.where(logits > NO_LOGIT, tl.exp(logits - new_peak[None, :]), 0.0), tl.exp(peak - new_peak)
    if less is not None:
        weights -= tl.where(less > NO_LOGIT, tl.exp(less - new_peak[None, :]), 0.0)
    out = tl.dot(values.T, weights.to(values.dtype), out * decay[None, :])
    return out, total * decay + tl.sum(weights, 0), new_peak


@triton.jit
def _row_logits(keys, rows, queries, scale, SIZE: tl.constexpr):
    return tl.where(rows[:, None] >= 0, tl.dot(load_rows(keys, rows, SIZE), queries) * scale, NO_LOGIT)


@triton.jit(do_not_specialize=["clusters", "pool", "most_sinks", "most_chosen"])
def read_kernel(
    q, keys, values, length, is_real, layouts, sinks, weights, counts, summaries, codes, steps, positions,
    logits, normalisers, listed, plans, scores, chosen, outs, totals, peaks, takens,
    scale, capacity, real_stride, clusters, pool, most_sinks, most_chosen,
    HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr, PROXIES: tl.constexpr,
    TILE: tl.constexpr, STAGES: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    stratum, head = tl.program_id(0) - 1, tl.program_id(1).to(tl.int64)
    sequence = head // HEADS
    _, _, strata, recent, first_member = load_layout(layouts, sequence)
    keys, values = keys + head * capacity * SIZE, values + head * capacity * SIZE
    listed, chosen, slots = listed + head * pool, chosen + head * most_chosen + stratum, head * pool * PAGE_ROWS

    shift, taken = 127 - (strata.to(tl.float32).to(tl.int32, bitcast=True) >> 23) + PAGE_BITS, 0  # By the exponent.
    if (stratum >= 0) & (stratum < strata):
        items = tl.load(plans + head * PLAN_SIZE + LISTED) << shift
        share = (tl.load(plans + head * PLAN_SIZE + ALLOWANCE) - stratum + strata - 1) // strata
        own_scores = scores + slots + stratum * (pool << shift)
        scan(
            q, weights, codes + slots * (SIZE // 2), steps + slots, listed, logits, normalisers, own_scores,
            head, stratum, shift, items, clusters, scale, GROUP, LANES, SIZE, TILE, STAGES,
        )  # fmt: skip
        tl.debug_barrier()
        taken = choose(own_scores, chosen, strata, items, share, SPAN)
    tl.debug_barrier()

    queries, out = load_queries(q, head, 0, SIZE, SIZE, GROUP, LANES), tl.zeros([SIZE, LANES], tl.float32)
    total, peak = tl.zeros([LANES], tl.float32), tl.full([LANES], NO_LOGIT, tl.float32)
    for start in tl.range(0, taken, ROWS, num_stages=1):
        rank = start + tl.arange(0, ROWS)
        # Spare lanes repeat the last row: Triton 3.6 fails to compile this chain of loads with masks.
        item = tl.load(chosen + tl.minimum(rank, taken - 1) * strata)
        slot, owner = locate(tl.load(listed + (item >> shift)), item, stratum, shift)
        rows, less = tl.where(rank < taken, tl.load(positions + slots + slot), -1), None
        if PROXIES:
            less = tl.where(
                rows[:, None] >= 0, tl.load(logit_places(logits, head, MEAN, owner, clusters, LANES)), NO_LOGIT
            )
        own_values = load_rows(values, rows, SIZE)
        out, total, peak = _accumulate(
            out, total, peak, _row_logits(keys, rows, queries, scale, SIZE), less, own_values
        )

    if stratum < 0:
        sinks, is_real = sinks + sequence * most_sinks, is_real + sequence * real_stride
        for start in tl.range(0, most_sinks + recent, EDGE_TILE, num_stages=1):
            edges = edge_rows(start, sinks, most_sinks, is_real, tl.load(length), recent, first_member)
            edge_values, edge_logits = load_rows(values, edges, SIZE), _row_logits(keys, edges, queries, scale, SIZE)
            out, total, peak = _accumulate(out, total, peak, edge_logits, None, edge_values)
        for start in tl.range(0, clusters if PROXIES else 0, CLUSTER_TILE, num_stages=1):
            cluster = start + tl.arange(0, CLUSTER_TILE)
            sizes = tl.load(counts + head * clusters + cluster, cluster < clusters, other=0)[:, None]
            means = tl.load(logit_places(logits, head, MEAN, cluster, clusters, LANES), sizes > 0, other=NO_LOGIT)
            means += tl.log(tl.maximum(sizes, 1).to(tl.float32))
            mean_values = load_summary(summaries, head, MEAN_VALUE, cluster, clusters, SIZE)
            out, total, peak = _accumulate(out, total, peak, means, None, mean_values)

    lane = tl.arange(0, LANES)
    part = (head * GROUP + lane) * tl.num_programs(0) + tl.program_id(0)
    tl.store(outs + part[None, :] * SIZE + tl.arange(0, SIZE)[:, None], out, lane[None, :] < GROUP)
    tl.store(totals + part, total, lane < GROUP)
    tl.store(peaks + part, peak, lane < GROUP)
    tl.store(takens + head * tl.num_programs(0) + tl.program_id(0), taken)


@triton.jit(do_not_specialize=["parts"])
def merge_parts_kernel(
    layouts, plans, outs, totals, peaks, takens, result, usage, parts,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Bound by latency. A program takes one query."""
    query, part, coordinate = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS), tl.arange(0, SIZE)
    head, own, is_part = query // GROUP, query * parts + part, part < parts
    peak = tl.load(peaks + own, is_part, other=NO_LOGIT)
    weights = tl.exp(peak - tl.max(peak, 0))
    total = tl.sum(tl.load(totals + own, is_part, other=0.0) * weights, 0)
    out = tl.load(outs + own[:, None] * SIZE + coordinate[None, :], is_part[:, None], other=0.0)
    tl.store(result + query * SIZE + coordinate, tl.sum(out * weights[:, None], 0) / tl.where(total == 0, 1.0, total))

    _, clusters, strata, _, _ = load_layout(layouts, head // HEADS)
    plan, term = plans + head * PLAN_SIZE, tl.arange(0, 8)
    exact = tl.load(plan + FIXED) + tl.sum(tl.load(takens + head * parts + part, is_part, other=0), 0)
    terms = tl.where(term == 0, exact, tl.where(term == 1, clusters, tl.where(term == 3, strata, 1)))
    terms = tl.where(term == 2, tl.load(plan + OPENED), terms).to(tl.float64) / tl.maximum(tl.load(plan + REAL), 1)
    tl.atomic_add(usage + query * 5 + term, terms, term < 5, sem="relaxed")
