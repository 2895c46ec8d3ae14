"""Step 5: capped water filling. Bound by latency. One warp takes a head, and lists the clusters that get tokens."""

import triton
import triton.language as tl

from openattn_plugin.kernels.addressing import MILLION, load_layout
from sparseattn_core.jit import with_fp_fusion


@triton.jit
def _shares(log_error, sizes, is_full, total):
    """What is left of `total` after the full clusters, divided among the others by their ε."""
    running_max = tl.max(tl.where(is_full, float("-inf"), log_error), 0)
    weights = tl.where(is_full, 0.0, tl.exp(tl.minimum(log_error - running_max, 0.0)))
    return weights / tl.maximum(tl.sum(weights, 0), 1.0) * (total - tl.sum(tl.where(is_full, sizes, 0), 0))


@triton.jit
def _largest(values, is_candidate, count):
    """Which candidates have the `count` largest values, with lower indices winning ties. It bisects their bits."""
    bits = values.to(tl.int32, bitcast=True)
    ordered = tl.where(is_candidate, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), -(2**31))
    low, high, above = tl.min(ordered, 0), tl.max(ordered, 0), count * 0
    while (low < high) & (above < count):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        found = tl.sum((ordered > middle).to(tl.int32), 0)
        low = tl.where(found > count, middle + 1, low)
        high = tl.where(found > count, high, middle)
        above = tl.where(found > count, above, found)
    is_tied = (ordered == high) & (tl.cumsum((ordered == high).to(tl.int32), 0) <= count - above)
    return is_candidate & ((ordered > high) | is_tied)


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters", "max_chosen"])
def quotas_kernel(
    seq_lens, layouts, counts, left, log_errors, fixed_counts, quotas, quota_ends, opened, opened_counts, num_items,
    usage, clusters, max_chosen, NUM_HEADS: tl.constexpr, CLUSTERS: tl.constexpr, FIXED_ITEMS: tl.constexpr,
):  # fmt: skip
    head, cluster = tl.program_id(0).to(tl.int64), tl.arange(0, CLUSTERS)
    millionths, used_clusters, _, _, _ = load_layout(layouts, head // NUM_HEADS)
    is_cluster, places = cluster < clusters, head * clusters + cluster
    sizes, log_error = tl.load(left + places, is_cluster, other=0), tl.load(log_errors + places, is_cluster, other=0.0)
    fixed = tl.load(fixed_counts + head)
    num_valid = fixed + tl.sum(sizes, 0)
    total = (num_valid.to(tl.int64) * millionths // MILLION).to(tl.int32) - fixed - (3 * used_clusters + 1) // 2
    total = tl.minimum(tl.maximum(total, 0), max_chosen)

    is_full = (sizes == 0) | (num_valid - fixed <= total)
    shares = _shares(log_error, sizes, is_full, total)
    while tl.max((~is_full & (shares >= sizes)).to(tl.int32), 0) != 0:
        is_full |= shares >= sizes
        shares = _shares(log_error, sizes, is_full, total)
    quota = tl.where(is_full, sizes, shares.to(tl.int32))

    quota += _largest(log_error, ~is_full, total - tl.sum(quota, 0)).to(tl.int32)
    tl.store(num_items + head, FIXED_ITEMS + tl.sum(quota, 0))

    is_opened = (quota > 0).to(tl.int32)
    tl.store(quotas + places, quota, is_cluster)
    tl.store(quota_ends + places, tl.cumsum(quota, 0), is_cluster)
    tl.store(opened + head * clusters + tl.cumsum(is_opened, 0) - 1, cluster, quota > 0)
    tl.store(opened_counts + head, tl.sum(is_opened, 0))

    term = tl.arange(0, 8)
    terms = tl.where(term == 0, fixed + tl.sum(quota, 0), tl.where(term == 1, used_clusters, 1))
    terms = tl.where(term == 2, tl.sum(tl.load(counts + places, quota > 0, other=0), 0), terms)
    terms = tl.where(term == 3, tl.load(seq_lens + head // NUM_HEADS), terms) / tl.maximum(num_valid, 1)
    tl.store(usage + head * 5 + term, tl.load(usage + head * 5 + term, term < 5) + terms, term < 5)
