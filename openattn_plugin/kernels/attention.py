"""Step 6: one softmax over the exact rows and the residual proxies.

Bound by gathering rows. A program takes one head through its keys and then its values, reading each once. What is
left of a cluster is never formed: its logit comes from running sums of the exact logits, and its value from the
cluster's whole sum, with each exact row weighed down by as much. All of that is in float32, so a nearly exhausted
cluster loses nothing that 16 bits would keep.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.gate import load_sums
from openattn_plugin.kernels.shapes import load_query, load_rows

_SPAN = tl.constexpr(1024)


@triton.jit(do_not_specialize=["clusters"])
def attention_kernel(
    q, keys, values, sums, left, logit_sums, quotas, quota_ends, rows, owners, logits, running_sums, row_weights,
    result, used_slots, scale, capacity, clusters, width,
    GROUP: tl.constexpr, SIZE: tl.constexpr, CLUSTERS: tl.constexpr, FIXED_SLOTS: tl.constexpr, PROXIES: tl.constexpr,
    TILE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    head, lane = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    keys, values = keys + head // GROUP * capacity * SIZE, values + head // GROUP * capacity * SIZE
    rows, owners, logits = rows + head * width, owners + head * width, logits + head * width
    running_sums, row_weights = running_sums + head * width, row_weights + head * clusters
    used = FIXED_SLOTS + tl.load(quota_ends + (head + 1) * clusters - 1)
    tl.store(used_slots + head, used)
    query = load_query(q, head, scale, SIZE)

    for start in tl.range(0, used, TILE, num_stages=STAGES):
        own_rows = tl.load(rows + start + lane, start + lane < used, other=-1)
        logit = tl.sum(load_rows(keys, own_rows, SIZE) * query[None, :], 1)
        tl.store(logits + start + lane, tl.where(own_rows >= 0, logit, float("-inf")), start + lane < used)
    tl.debug_barrier()

    peak, carried = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float64)
    for start in range(0, used, _SPAN):
        slot = start + tl.arange(0, _SPAN)
        span = tl.load(logits + slot, slot < used, other=float("-inf"))
        peak = tl.maximum(peak, tl.max(span, 0))
        if PROXIES:  # In float64, since two of these sums are subtracted.
            terms = tl.where((slot >= FIXED_SLOTS) & (slot < used), span, 0.0).to(tl.float64)
            tl.store(running_sums + slot, carried + tl.cumsum(terms, 0), slot < used)
            carried += tl.sum(terms, 0)

    total, out = tl.zeros([], tl.float32), tl.zeros([SIZE], tl.float32)
    if PROXIES:
        tl.debug_barrier()
        cluster = tl.arange(0, CLUSTERS)
        is_cluster, places = cluster < clusters, head * clusters + cluster
        quota = tl.load(quotas + places, is_cluster, other=0)
        last = running_sums + FIXED_SLOTS - 1 + tl.load(quota_ends + places, is_cluster, other=0)
        exact_sum = (tl.load(last) - tl.load(last - quota)).to(tl.float32)
        residue = tl.load(left + places, is_cluster, other=0) - quota
        mean_logit = (tl.load(logit_sums + places, is_cluster, other=0.0) - exact_sum) / tl.maximum(residue, 1)
        mean_logit = tl.where(residue > 0, mean_logit, float("-inf"))
        peak = tl.maximum(peak, tl.max(mean_logit, 0))
        row_weight = tl.exp(mean_logit - peak)
        total += tl.sum(row_weight * residue, 0)
        tl.store(row_weights + cluster, row_weight, is_cluster)
        tl.debug_barrier()
        for start in range(0, clusters, TILE // 2):
            some = start + tl.arange(0, TILE // 2)
            shares = tl.load(row_weights + some, some < clusters, other=0.0)
            out += tl.sum(load_sums(sums, head, 2, some, some < clusters, clusters, SIZE) * shares[:, None], 0)

    for start in range(0, used, _SPAN):  # Each logit becomes its row's weight.
        slot = start + tl.arange(0, _SPAN)
        weights = tl.exp(tl.load(logits + slot, slot < used, other=float("-inf")) - peak)
        total += tl.sum(weights, 0)
        if PROXIES:
            owner = tl.load(owners + slot, slot < used, other=-1)
            weights -= tl.load(row_weights + owner, owner >= 0, other=0.0)
        tl.store(logits + slot, weights, slot < used)
    tl.debug_barrier()

    for start in tl.range(0, used, TILE, num_stages=STAGES):
        own_values = load_rows(values, tl.load(rows + start + lane, start + lane < used, other=-1), SIZE)
        out += tl.sum(own_values * tl.load(logits + start + lane, start + lane < used, other=0.0)[:, None], 0)
    tl.store(result + head * SIZE + tl.arange(0, SIZE), out / tl.where(total == 0, 1.0, total))
