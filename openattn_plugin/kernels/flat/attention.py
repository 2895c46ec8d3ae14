"""Step 6: one softmax over the exact tokens and the residual proxies, in four launches.

The first and third are bound by gathering keys and values, each once, so a head's tokens are shared out among programs.
What is left of a cluster is never formed: its logit comes from running sums of the exact logits, and its value from the
cluster's whole sum, with each exact token weighed down by as much. All of that is in float32 or wider, so a nearly
exhausted cluster loses nothing that 16 bits would keep.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.addressing import load_vectors
from openattn_plugin.kernels.flat.gate import load_sums
from openattn_plugin.kernels.flat.shapes import load_query
from sparseattn_core.jit import with_fp_fusion

_SPAN = tl.constexpr(1024)


@with_fp_fusion
@triton.jit
def logits_kernel(
    q, keys, tokens, num_items, logits, scale, capacity, width,
    GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    item, head = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1).to(tl.int64)
    is_used = item < tl.load(num_items + head)
    positions = tl.load(tokens + head * width + item, is_used, other=-1)
    k = load_vectors(keys + head // GROUP * capacity * HEAD_DIM, positions, HEAD_DIM).to(tl.float32)
    logit = tl.sum(k * load_query(q, head, scale, HEAD_DIM)[None, :], 1)
    tl.store(logits + head * width + item, tl.where(positions >= 0, logit, float("-inf")), is_used)


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters"])
def softmax_kernel(
    logits, owners, num_items, left, logit_sums, quotas, quota_ends, running_sums, sum_weights, denominators,
    clusters, width, CLUSTERS: tl.constexpr, FIXED_ITEMS: tl.constexpr, PROXIES: tl.constexpr,
):  # fmt: skip
    """Turns each logit into its token's weight, and gives each cluster's sum of values one. A program takes a head."""
    head = tl.program_id(0).to(tl.int64)
    logits, owners, running_sums = logits + head * width, owners + head * width, running_sums + head * width
    used, running_max, carried = tl.load(num_items + head), tl.full([], -1e30, tl.float32), tl.zeros([], tl.float64)
    for start in range(0, used, _SPAN):
        item = start + tl.arange(0, _SPAN)
        span = tl.load(logits + item, item < used, other=float("-inf"))
        running_max = tl.maximum(running_max, tl.max(span, 0))
        if PROXIES:  # In float64, since two of these sums are subtracted.
            terms = tl.where((item >= FIXED_ITEMS) & (item < used), span, 0.0).to(tl.float64)
            tl.store(running_sums + item, carried + tl.cumsum(terms, 0), item < used)
            carried += tl.sum(terms, 0)
    tl.debug_barrier()

    denominator = tl.zeros([], tl.float32)
    if PROXIES:
        is_cluster, places = tl.arange(0, CLUSTERS) < clusters, head * clusters + tl.arange(0, CLUSTERS)
        quota = tl.load(quotas + places, is_cluster, other=0)
        last = running_sums + FIXED_ITEMS - 1 + tl.load(quota_ends + places, is_cluster, other=0)
        exact_sum = (tl.load(last) - tl.load(last - quota)).to(tl.float32)
        residue = tl.load(left + places, is_cluster, other=0) - quota
        mean_logit = (tl.load(logit_sums + places, is_cluster, other=0.0) - exact_sum) / tl.maximum(residue, 1)
        mean_logit = tl.where(residue > 0, mean_logit, float("-inf"))
        running_max = tl.maximum(running_max, tl.max(mean_logit, 0))
        denominator += tl.sum(tl.exp(mean_logit - running_max) * residue, 0)
        tl.store(sum_weights + places, tl.exp(mean_logit - running_max), is_cluster)
        tl.debug_barrier()

    for start in range(0, used, _SPAN):
        item = start + tl.arange(0, _SPAN)
        weights = tl.exp(tl.load(logits + item, item < used, other=float("-inf")) - running_max)
        denominator += tl.sum(weights, 0)
        if PROXIES:
            owner = tl.load(owners + item, item < used, other=-1)
            weights -= tl.load(sum_weights + head * clusters + owner, owner >= 0, other=0.0)
        tl.store(logits + item, weights, item < used)
    tl.store(denominators + head, denominator)


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters"])
def values_kernel(
    values, sums, tokens, num_items, weights, sum_weights, partials, capacity, clusters, width,
    GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A program weighs one tile of tokens or, after those, as many bytes of the clusters' sums."""
    split, head, token_splits = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.cdiv(width, TILE)
    if split < token_splits:
        item = split * TILE + tl.arange(0, TILE)
        is_used = item < tl.load(num_items + head)
        positions = tl.load(tokens + head * width + item, is_used, other=-1)
        v = load_vectors(values + head // GROUP * capacity * HEAD_DIM, positions, HEAD_DIM).to(tl.float32)
        out = tl.sum(v * tl.load(weights + head * width + item, is_used, other=0.0)[:, None], 0)
    else:
        cluster = (split - token_splits) * (TILE // 2) + tl.arange(0, TILE // 2)
        cluster_weights = tl.load(sum_weights + head * clusters + cluster, cluster < clusters, other=0.0)
        out = tl.sum(
            load_sums(sums, head, 2, cluster, cluster < clusters, clusters, HEAD_DIM) * cluster_weights[:, None], 0
        )
    tl.store(partials + (head * tl.num_programs(0) + split) * HEAD_DIM + tl.arange(0, HEAD_DIM), out)


@with_fp_fusion
@triton.jit(do_not_specialize=["count"])
def merge_kernel(partials, denominators, result, count, HEAD_DIM: tl.constexpr):
    head, out = tl.program_id(0).to(tl.int64), tl.zeros([HEAD_DIM], tl.float32)
    for start in range(0, count, 32):
        split = start + tl.arange(0, 32)
        out += tl.sum(load_vectors(partials + head * count * HEAD_DIM, tl.where(split < count, split, -1), HEAD_DIM), 0)
    denominator = tl.load(denominators + head)
    tl.store(result + head * HEAD_DIM + tl.arange(0, HEAD_DIM), out / tl.where(denominator == 0, 1.0, denominator))
