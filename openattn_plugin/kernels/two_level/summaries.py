"""A step's first kernel: all that follows from the queries before anything is chosen. Bound by reading the summaries.

A head's first program stores its new token, if it is given one, and attends to its sink and recent tokens. The last
quantises its queries for the scan. Each other one takes a tile of clusters, for their logits, or some rows of the
covariance.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels import constants
from openattn_plugin.kernels.addressing import load_layout, locate, store_token
from openattn_plugin.kernels.pdl import wait_for_previous
from openattn_plugin.kernels.softmax import (
    accumulate_tokens,
    empty_partial,
    load_queries,
    store_partial,
)
from openattn_plugin.kernels.two_level.records import (
    CENTRE,
    CLUSTER_TILE,
    CODE_LIMIT,
    COUNTERS,
    DEVIATION,
    MEAN,
    NUM_FIXED,
    OFFSET,
    OPENED_PAGES,
    OPENED_TOKENS,
    QUERY_SCALE,
    direction_pointers,
    logit_pointers,
    term_pointers,
)
from sparseattn_core.jit import with_fp_fusion

COVARIANCE_ROWS = tl.constexpr(64)
_FIXED_TILE = tl.constexpr(32)
_QUERY_LIMIT = tl.constexpr(constants.QUERY_LIMIT)


@triton.jit
def _fixed_positions(item, sinks, max_sinks, valid_mask, seq_len, recent, first_member):
    """A sequence's sink tokens and then its recent ones, with -1 in gaps."""
    sink, newest = tl.load(sinks + item, item < max_sinks, other=-1), seq_len - 1 - (item - max_sinks)
    is_recent = (item >= max_sinks) & (item < max_sinks + recent) & (newest >= first_member)
    is_recent &= tl.load(valid_mask + newest, is_recent, other=0) != 0
    return tl.where(is_recent, newest, sink)


@triton.jit
def _quantise_queries(queries, weight, quantised_q, terms, head, scale, HEAD_DIM: tl.constexpr, LANES: tl.constexpr):
    """The scan multiplies a byte's high half where it lies, and so takes 16 times the low half's sum too."""
    coordinate, lane = tl.arange(0, HEAD_DIM)[:, None], tl.arange(0, LANES)[None, :]
    weighted = queries / weight[:, None]
    query_scale = tl.maximum(tl.max(tl.abs(weighted), 0) / _QUERY_LIMIT, 1e-30)
    quantised = tl.floor(weighted / query_scale[None, :] + 0.5)
    tl.store(quantised_q + (head * LANES + lane) * HEAD_DIM + coordinate, quantised.to(tl.int8))
    tl.store(term_pointers(terms, head, QUERY_SCALE, LANES), query_scale * (scale / 16))
    offsets = quantised * tl.where(coordinate < HEAD_DIM // 2, -CODE_LIMIT, 0.5)
    tl.store(term_pointers(terms, head, OFFSET, LANES), 16 * tl.sum(offsets, 0))


@with_fp_fusion
@triton.jit(do_not_specialize=["num_clusters", "max_sinks", "num_partials"])
def summaries_kernel(
    q, new_keys, new_values, kv, slots, seq_lens, valid_mask, layouts, sinks, weights, used_clusters, summaries,
    covariances, covariance_scales, logits, directions, quantised_q, terms, counters, partials,
    scale, mask_stride, num_clusters, max_sinks, num_partials,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, HEAD_DIM: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    wait_for_previous(USE_PDL)
    program, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    slot, kv_head, index_head = locate(slots, head, KV_HEADS)
    first_of_rows = 1 + tl.cdiv(num_clusters, CLUSTER_TILE)
    if program == 0:
        seq_len, partial = tl.load(seq_lens + slot), empty_partial(HEAD_DIM, LANES)
        _, _, _, recent, first_member = load_layout(layouts, slot)
        queries = load_queries(q, head, HEAD_DIM, GROUP, LANES)
        if new_keys is not None:
            new = head * HEAD_DIM
            store_token(kv, slot, kv_head, seq_len - 1, new_keys + new, new_values + new, HEAD_DIM)
        slot_sinks, slot_mask, num_fixed = sinks + slot * max_sinks, valid_mask + slot * mask_stride, 0
        for start in tl.range(0, max_sinks + recent, _FIXED_TILE, num_stages=1):
            item = start + tl.arange(0, _FIXED_TILE)
            positions = _fixed_positions(item, slot_sinks, max_sinks, slot_mask, seq_len, recent, first_member)
            partial = accumulate_tokens(partial, queries, kv, slot, kv_head, positions, None, scale)
            num_fixed += tl.sum((positions >= 0).to(tl.int32), 0)
        tl.store(counters + head * COUNTERS + NUM_FIXED, num_fixed)
        store_partial(partials, partial, head, program, num_partials, GROUP)
    elif program == tl.num_programs(0) - 1:
        weight = tl.load(weights + index_head * HEAD_DIM + tl.arange(0, HEAD_DIM))
        queries = load_queries(q, head, HEAD_DIM, GROUP, LANES)
        _quantise_queries(queries, weight, quantised_q, terms, head, scale, HEAD_DIM, LANES)
        tl.store(counters + head * COUNTERS + OPENED_PAGES, 0)
        tl.store(counters + head * COUNTERS + OPENED_TOKENS, 0)
    elif program >= first_of_rows:
        row = (program - first_of_rows) * COVARIANCE_ROWS + tl.arange(0, COVARIANCE_ROWS)
        rows = tl.load(covariances + (index_head * HEAD_DIM + row[:, None]) * HEAD_DIM + tl.arange(0, HEAD_DIM))
        queries, size = load_queries(q, head, HEAD_DIM, GROUP, LANES), tl.load(covariance_scales + index_head) * scale
        tl.store(direction_pointers(directions, head, row, HEAD_DIM, LANES), tl.dot(rows, queries) * size)
    else:
        cluster = (program - 1) * CLUSTER_TILE + tl.arange(0, CLUSTER_TILE)
        is_used = cluster[:, None] < tl.maximum(tl.load(used_clusters + index_head), 1)
        queries, stride = load_queries(q, head, HEAD_DIM, GROUP, LANES), num_clusters * HEAD_DIM
        summary = summaries + (index_head * 4 * num_clusters + cluster[:, None]) * HEAD_DIM + tl.arange(0, HEAD_DIM)
        centres = tl.load(summary + CENTRE * stride, is_used, other=0.0)
        means = tl.load(summary + MEAN * stride, is_used, other=0.0)
        deviations = tl.load(summary + DEVIATION * stride, is_used, other=0.0).to(tl.float32)
        scaled, is_cluster = queries.to(tl.float32) * scale, cluster[:, None] < num_clusters
        centre_logits, mean_logits = tl.dot(centres, queries) * scale, tl.dot(means, queries) * scale
        spreads = tl.sqrt(tl.dot(deviations * deviations, scaled * scaled))
        tl.store(logit_pointers(logits, head, CENTRE, cluster, num_clusters, LANES), centre_logits, is_cluster)
        tl.store(logit_pointers(logits, head, MEAN, cluster, num_clusters, LANES), mean_logits, is_cluster)
        tl.store(logit_pointers(logits, head, DEVIATION, cluster, num_clusters, LANES), spreads, is_cluster)
