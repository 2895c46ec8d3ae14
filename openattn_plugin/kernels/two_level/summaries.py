"""All that follows from the queries before anything is chosen. Bound by reading the summaries.

A head's first program attends to its edge rows, and rounds its queries for the scan. Each other one takes a tile of
clusters: their logits, and their proxies' part of the softmax.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.shapes import load_layout
from openattn_plugin.kernels.two_level.parts import NO_LOGIT, accumulate, accumulate_rows, empty_part, store_part
from openattn_plugin.kernels.two_level.records import (
    CENTRE,
    DEVIATION,
    FIXED,
    MEAN,
    MEAN_VALUE,
    OFFSET,
    PLAN_SIZE,
    UNIT,
    load_queries,
    load_summary,
    logit_places,
    term_places,
)
from openattn_plugin.ops.two_level import codebook, selection

CLUSTER_TILE = tl.constexpr(32)
_EDGE_TILE = tl.constexpr(32)
_CODE_LIMIT, _QUERY_LIMIT = tl.constexpr(codebook.CODE_LIMIT), tl.constexpr(selection.QUERY_LIMIT)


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
    offsets = own * tl.where(coordinate < SIZE // 2, -_CODE_LIMIT, 0.5)
    tl.store(term_places(terms, head, OFFSET, LANES), 16 * tl.sum(offsets, 0))


@triton.jit(do_not_specialize=["clusters", "most_sinks", "parts"])
def summaries_kernel(
    q, keys, values, length, is_real, layouts, sinks, weights, counts, used_clusters, summaries,
    logits, digits, terms, plans, outs, totals, peaks, scale, capacity, real_stride, clusters, most_sinks, parts,
    HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    part, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    queries = load_queries(q, head, SIZE, GROUP, LANES)
    out, total, peak = empty_part(SIZE, LANES)
    if part == 0:
        sequence, stored, rows_in_use = head // HEADS, head * capacity * SIZE, tl.load(length)
        weight = tl.load(weights + head * SIZE + tl.arange(0, SIZE))
        _, _, _, recent, first_member = load_layout(layouts, sequence)
        own_sinks, own_real, fixed = sinks + sequence * most_sinks, is_real + sequence * real_stride, 0
        for start in tl.range(0, most_sinks + recent, _EDGE_TILE, num_stages=1):
            slot = start + tl.arange(0, _EDGE_TILE)
            rows = _edge_rows(slot, own_sinks, most_sinks, own_real, rows_in_use, recent, first_member)
            out, total, peak = accumulate_rows(
                out, total, peak, queries, keys + stored, values + stored, rows, None, scale
            )
            fixed += tl.sum((rows >= 0).to(tl.int32), 0)
        tl.store(plans + head * PLAN_SIZE + FIXED, fixed)
        _round_queries(queries, weight, digits, terms, head, scale, SIZE, LANES)
    else:
        cluster = (part - 1) * CLUSTER_TILE + tl.arange(0, CLUSTER_TILE)
        in_use = tl.load(used_clusters + head)
        sizes = tl.load(counts + head * clusters + cluster, cluster < clusters, other=0)[:, None]
        centres = load_summary(summaries, head, CENTRE, cluster, clusters, in_use, SIZE)
        means = load_summary(summaries, head, MEAN, cluster, clusters, in_use, SIZE)
        deviations = load_summary(summaries, head, DEVIATION, cluster, clusters, in_use, SIZE).to(tl.float32)
        mean_values = load_summary(summaries, head, MEAN_VALUE, cluster, clusters, in_use, SIZE)
        scaled, is_cluster = queries.to(tl.float32) * scale, cluster[:, None] < clusters
        centre_logits, mean_logits = tl.dot(centres, queries) * scale, tl.dot(means, queries) * scale
        spreads = tl.sqrt(tl.dot(deviations * deviations, scaled * scaled))
        weighed = tl.where(sizes > 0, mean_logits + tl.log(tl.maximum(sizes, 1).to(tl.float32)), NO_LOGIT)
        out, total, peak = accumulate(out, total, peak, weighed, None, mean_values)
        tl.store(logit_places(logits, head, CENTRE, cluster, clusters, LANES), centre_logits, is_cluster)
        tl.store(logit_places(logits, head, MEAN, cluster, clusters, LANES), mean_logits, is_cluster)
        tl.store(logit_places(logits, head, DEVIATION, cluster, clusters, LANES), spreads, is_cluster)
    store_part(outs, totals, peaks, out, total, peak, head, part, parts, GROUP)
