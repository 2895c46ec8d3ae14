"""All that follows from the queries before anything is chosen. Bound by reading the summaries.

A head's first program appends its new row, if it is given one, and attends to its edge rows. The last rounds its
queries for the scan. Each other one takes a tile of clusters: their logits, and their proxies' part of the softmax.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels import constants
from openattn_plugin.kernels.chaining import wait_for_previous
from openattn_plugin.kernels.parts import (
    NO_LOGIT,
    accumulate,
    accumulate_rows,
    append_row,
    empty_part,
    load_queries,
    store_part,
)
from openattn_plugin.kernels.shapes import load_layout
from openattn_plugin.kernels.two_level.records import (
    CENTRE,
    CODE_LIMIT,
    DEVIATION,
    FIXED,
    LISTED,
    MEAN,
    MEAN_VALUE,
    OFFSET,
    OPENED,
    PLAN_SIZE,
    UNIT,
    logit_places,
    term_places,
)
from sparseattn_core.jit import with_fp_fusion

CLUSTER_TILE = tl.constexpr(32)
_EDGE_TILE = tl.constexpr(32)
_QUERY_LIMIT = tl.constexpr(constants.QUERY_LIMIT)


@triton.jit
def _edge_rows(slot, sinks, most_sinks, is_real, length, recent, first_member):
    """A sequence's sink rows and then its recent ones, with -1 in gaps."""
    sink, newest = tl.load(sinks + slot, slot < most_sinks, other=-1), length - 1 - (slot - most_sinks)
    is_recent = (slot >= most_sinks) & (slot < most_sinks + recent) & (newest >= first_member)
    is_recent &= tl.load(is_real + newest, is_recent, other=0) != 0
    return tl.where(is_recent, newest, sink)


@triton.jit
def _round_queries(queries, weight, digits, terms, head, scale, SIZE: tl.constexpr, LANES: tl.constexpr):
    """The scan multiplies a byte's high half where it lies, and so takes 16 times the low half's sum too."""
    coordinate = tl.arange(0, SIZE)[:, None]
    own = queries / weight[:, None]
    unit = tl.maximum(tl.max(tl.abs(own), 0) / _QUERY_LIMIT, 1e-30)
    own = tl.floor(own / unit[None, :] + 0.5)
    tl.store(digits + (head * LANES + tl.arange(0, LANES)[None, :]) * SIZE + coordinate, own.to(tl.int8))
    tl.store(term_places(terms, head, UNIT, LANES), unit * (scale / 16))
    offsets = own * tl.where(coordinate < SIZE // 2, -CODE_LIMIT, 0.5)
    tl.store(term_places(terms, head, OFFSET, LANES), 16 * tl.sum(offsets, 0))


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters", "most_sinks", "parts"])
def summaries_kernel(
    q, new_keys, new_values, keys, values, length, is_real, layouts, sinks, weights, counts, used_clusters, summaries,
    logits, digits, terms, plans, outs, totals, peaks, scale, capacity, real_stride, clusters, most_sinks, parts,
    HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    wait_for_previous(CHAINED)
    part, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    out, total, peak = empty_part(SIZE, LANES)
    if part == 0:
        sequence, stored, rows_in_use = head // HEADS, head * capacity * SIZE, tl.load(length)
        _, _, _, recent, first_member = load_layout(layouts, sequence)
        queries = load_queries(q, head, SIZE, GROUP, LANES)
        if new_keys is not None:
            append_row(keys + stored, values + stored, new_keys, new_values, head, rows_in_use, SIZE)
            rows_in_use += 1
        own_sinks, own_real, fixed = sinks + sequence * most_sinks, is_real + sequence * real_stride, 0
        for start in tl.range(0, most_sinks + recent, _EDGE_TILE, num_stages=1):
            slot = start + tl.arange(0, _EDGE_TILE)
            rows = _edge_rows(slot, own_sinks, most_sinks, own_real, rows_in_use, recent, first_member)
            out, total, peak = accumulate_rows(
                out, total, peak, queries, keys + stored, values + stored, rows, None, scale
            )
            fixed += tl.sum((rows >= 0).to(tl.int32), 0)
        tl.store(plans + head * PLAN_SIZE + FIXED, fixed)
        store_part(outs, totals, peaks, out, total, peak, head, part, parts, GROUP)
    elif part == tl.num_programs(0) - 1:
        weight = tl.load(weights + head * SIZE + tl.arange(0, SIZE))
        _round_queries(load_queries(q, head, SIZE, GROUP, LANES), weight, digits, terms, head, scale, SIZE, LANES)
        tl.store(plans + head * PLAN_SIZE + LISTED, 0)
        tl.store(plans + head * PLAN_SIZE + OPENED, 0)
    else:
        cluster = (part - 1) * CLUSTER_TILE + tl.arange(0, CLUSTER_TILE)
        is_used = cluster[:, None] < tl.maximum(tl.load(used_clusters + head), 1)
        sizes = tl.load(counts + head * clusters + cluster, cluster < clusters, other=0)[:, None]
        queries = load_queries(q, head, SIZE, GROUP, LANES)
        own = summaries + (head * 4 * clusters + cluster[:, None]) * SIZE + tl.arange(0, SIZE)[None, :]
        centres = tl.load(own + CENTRE * clusters * SIZE, is_used, other=0.0)
        means = tl.load(own + MEAN * clusters * SIZE, is_used, other=0.0)
        deviations = tl.load(own + DEVIATION * clusters * SIZE, is_used, other=0.0).to(tl.float32)
        mean_values = tl.load(own + MEAN_VALUE * clusters * SIZE, is_used, other=0.0)
        scaled, is_cluster = queries.to(tl.float32) * scale, cluster[:, None] < clusters
        centre_logits, mean_logits = tl.dot(centres, queries) * scale, tl.dot(means, queries) * scale
        spreads = tl.sqrt(tl.dot(deviations * deviations, scaled * scaled))
        weighed = tl.where(sizes > 0, mean_logits + tl.log(tl.maximum(sizes, 1).to(tl.float32)), NO_LOGIT)
        out, total, peak = accumulate(out, total, peak, weighed, None, mean_values)
        tl.store(logit_places(logits, head, CENTRE, cluster, clusters, LANES), centre_logits, is_cluster)
        tl.store(logit_places(logits, head, MEAN, cluster, clusters, LANES), mean_logits, is_cluster)
        tl.store(logit_places(logits, head, DEVIATION, cluster, clusters, LANES), spreads, is_cluster)
        store_part(outs, totals, peaks, out, total, peak, head, part, parts, GROUP)
