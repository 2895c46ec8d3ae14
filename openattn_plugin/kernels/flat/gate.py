"""Step 4: each cluster's logit sum and log ε. Bound by reading the sums. A program takes 16 clusters of one head."""

import triton
import triton.language as tl

from openattn_plugin.kernels.flat.shapes import NO_ERROR, load_query
from sparseattn_core.jit import with_fp_fusion

CLUSTERS_EACH = tl.constexpr(16)


@triton.jit
def load_sums(sums, head, term, cluster, is_cluster, clusters, HEAD_DIM: tl.constexpr):
    """Term 0, 1 or 2 is the sum of k, k² or v."""
    places = ((head * 3 + term) * clusters + cluster[:, None]) * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    return tl.load(sums + places, is_cluster[:, None], other=0.0)


@triton.jit
def error_gate(query, counts, key_sums, square_sums):
    sizes = tl.maximum(counts, 1).to(tl.float32)
    means = key_sums / sizes[:, None]
    logit_sums = tl.sum(key_sums * query[None, :], 1)
    variances = tl.sum(tl.maximum(square_sums / sizes[:, None] - means * means, 0.0) * (query * query)[None, :], 1)
    spread = tl.erf(tl.sqrt(tl.maximum(variances, 1e-37) / 2))
    log_errors = tl.log(sizes) + logit_sums / sizes + variances / 2 + tl.log(spread)
    # The last test also catches NaN, which must not reach the quotas.
    return logit_sums, tl.where((counts > 1) & (variances > 0) & (tl.abs(log_errors) < -NO_ERROR), log_errors, NO_ERROR)


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters"])
def gate_kernel(q, counts, sums, left, logit_sums, log_errors, scale, clusters, HEAD_DIM: tl.constexpr):
    cluster, head = tl.program_id(0) * CLUSTERS_EACH + tl.arange(0, CLUSTERS_EACH), tl.program_id(1).to(tl.int64)
    is_cluster, places = cluster < clusters, head * clusters + cluster
    sizes = tl.load(counts + places, is_cluster, other=0)
    key_sums = load_sums(sums, head, 0, cluster, is_cluster, clusters, HEAD_DIM)
    square_sums = load_sums(sums, head, 1, cluster, is_cluster, clusters, HEAD_DIM)
    logit_sum, log_error = error_gate(load_query(q, head, scale, HEAD_DIM), sizes, key_sums, square_sums)
    tl.store(left + places, sizes, is_cluster)
    tl.store(logit_sums + places, logit_sum, is_cluster)
    tl.store(log_errors + places, log_error, is_cluster)
