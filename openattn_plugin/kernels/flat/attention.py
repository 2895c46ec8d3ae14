"""Step 6: one softmax over the exact rows and the residual proxies, in four launches.

The first and third are bound by gathering keys and values, each once, so a head's rows are shared out among programs.
What is left of a cluster is never formed: its logit comes from running sums of the exact logits, and its value from the
cluster's whole sum, with each exact row weighed down by as much. All of that is in float32 or wider, so a nearly
exhausted cluster loses nothing that 16 bits would keep.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.flat.gate import load_sums
from openattn_plugin.kernels.flat.shapes import load_query
from openattn_plugin.kernels.shapes import load_rows
from sparseattn_core.jit import with_fp_fusion

_SPAN = tl.constexpr(1024)


@with_fp_fusion
@triton.jit
def logits_kernel(
    q, keys, rows, used_slots, logits, scale, capacity, width,
    GROUP: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    slot, head = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1).to(tl.int64)
    is_used = slot < tl.load(used_slots + head)
    own_rows = tl.load(rows + head * width + slot, is_used, other=-1)
    k = load_rows(keys + head // GROUP * capacity * SIZE, own_rows, SIZE).to(tl.float32)
    logit = tl.sum(k * load_query(q, head, scale, SIZE)[None, :], 1)
    tl.store(logits + head * width + slot, tl.where(own_rows >= 0, logit, float("-inf")), is_used)


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters"])
def softmax_kernel(
    logits, owners, used_slots, left, logit_sums, quotas, quota_ends, running_sums, sum_weights, totals,
    clusters, width, CLUSTERS: tl.constexpr, FIXED_SLOTS: tl.constexpr, PROXIES: tl.constexpr,
):  # fmt: skip
    """Turns each logit into its row's weight, and gives each cluster's sum of values one. A program takes one head."""
    head = tl.program_id(0).to(tl.int64)
    logits, owners, running_sums = logits + head * width, owners + head * width, running_sums + head * width
    used, peak, carried = tl.load(used_slots + head), tl.full([], -1e30, tl.float32), tl.zeros([], tl.float64)
    for start in range(0, used, _SPAN):
        slot = start + tl.arange(0, _SPAN)
        span = tl.load(logits + slot, slot < used, other=float("-inf"))
        peak = tl.maximum(peak, tl.max(span, 0))
        if PROXIES:  # In float64, since two of these sums are subtracted.
            terms = tl.where((slot >= FIXED_SLOTS) & (slot < used), span, 0.0).to(tl.float64)
            tl.store(running_sums + slot, carried + tl.cumsum(terms, 0), slot < used)
            carried += tl.sum(terms, 0)
    tl.debug_barrier()

    total = tl.zeros([], tl.float32)
    if PROXIES:
        is_cluster, places = tl.arange(0, CLUSTERS) < clusters, head * clusters + tl.arange(0, CLUSTERS)
        quota = tl.load(quotas + places, is_cluster, other=0)
        last = running_sums + FIXED_SLOTS - 1 + tl.load(quota_ends + places, is_cluster, other=0)
        exact_sum = (tl.load(last) - tl.load(last - quota)).to(tl.float32)
        residue = tl.load(left + places, is_cluster, other=0) - quota
        mean_logit = (tl.load(logit_sums + places, is_cluster, other=0.0) - exact_sum) / tl.maximum(residue, 1)
        mean_logit = tl.where(residue > 0, mean_logit, float("-inf"))
        peak = tl.maximum(peak, tl.max(mean_logit, 0))
        total += tl.sum(tl.exp(mean_logit - peak) * residue, 0)
        tl.store(sum_weights + places, tl.exp(mean_logit - peak), is_cluster)
        tl.debug_barrier()

    for start in range(0, used, _SPAN):
        slot = start + tl.arange(0, _SPAN)
        weights = tl.exp(tl.load(logits + slot, slot < used, other=float("-inf")) - peak)
        total += tl.sum(weights, 0)
        if PROXIES:
            owner = tl.load(owners + slot, slot < used, other=-1)
            weights -= tl.load(sum_weights + head * clusters + owner, owner >= 0, other=0.0)
        tl.store(logits + slot, weights, slot < used)
    tl.store(totals + head, total)


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters"])
def values_kernel(
    values, sums, rows, used_slots, weights, sum_weights, parts, capacity, clusters, width,
    GROUP: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A program weighs one tile of rows or, after those, as many bytes of the clusters' sums."""
    part, head, row_parts = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.cdiv(width, TILE)
    if part < row_parts:
        slot = part * TILE + tl.arange(0, TILE)
        is_used = slot < tl.load(used_slots + head)
        own_rows = tl.load(rows + head * width + slot, is_used, other=-1)
        v = load_rows(values + head // GROUP * capacity * SIZE, own_rows, SIZE).to(tl.float32)
        out = tl.sum(v * tl.load(weights + head * width + slot, is_used, other=0.0)[:, None], 0)
    else:
        cluster = (part - row_parts) * (TILE // 2) + tl.arange(0, TILE // 2)
        own_weights = tl.load(sum_weights + head * clusters + cluster, cluster < clusters, other=0.0)
        out = tl.sum(load_sums(sums, head, 2, cluster, cluster < clusters, clusters, SIZE) * own_weights[:, None], 0)
    tl.store(parts + (head * tl.num_programs(0) + part) * SIZE + tl.arange(0, SIZE), out)


@with_fp_fusion
@triton.jit(do_not_specialize=["count"])
def merge_kernel(parts, totals, result, count, SIZE: tl.constexpr):
    head, out = tl.program_id(0).to(tl.int64), tl.zeros([SIZE], tl.float32)
    for start in range(0, count, 32):
        part = start + tl.arange(0, 32)
        out += tl.sum(load_rows(parts + head * count * SIZE, tl.where(part < count, part, -1), SIZE), 0)
    total = tl.load(totals + head)
    tl.store(result + head * SIZE + tl.arange(0, SIZE), out / tl.where(total == 0, 1.0, total))
