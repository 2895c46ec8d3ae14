"""A softmax in parts, and their merge. A head's parts are its edge rows, its tiles of proxies, and its strata.

A stratum weighs each row by its own weight less its cluster's, since the proxy stands for the whole cluster. Its total
may therefore be negative.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.shapes import load_layout
from openattn_plugin.kernels.two_level.records import FIXED, OPENED, PLAN_SIZE, REAL, load_rows

NO_LOGIT = tl.constexpr(-1e30)  # Finite, so that nothing to attend to gives zeros.


@triton.jit
def empty_part(SIZE: tl.constexpr, LANES: tl.constexpr):
    return tl.zeros([SIZE, LANES], tl.float32), tl.zeros([LANES], tl.float32), tl.full([LANES], NO_LOGIT, tl.float32)


@triton.jit
def accumulate(out, total, peak, logits, less, values):
    """Add `values` (rows, head size), weighed by exp(`logits`), less exp(`less`) unless that is None."""
    new_peak = tl.maximum(peak, tl.max(logits if less is None else tl.maximum(logits, less), 0))
    weights, decay = tl.where(logits > NO_LOGIT, tl.exp(logits - new_peak[None, :]), 0.0), tl.exp(peak - new_peak)
    if less is not None:
        weights -= tl.where(less > NO_LOGIT, tl.exp(less - new_peak[None, :]), 0.0)
    out = tl.dot(values.T, weights.to(values.dtype), out * decay[None, :])
    return out, total * decay + tl.sum(weights, 0), new_peak


@triton.jit
def accumulate_rows(out, total, peak, queries, keys, values, rows, less, scale):
    own_keys, own_values = load_rows(keys, rows, out.shape[0]), load_rows(values, rows, out.shape[0])
    logits = tl.where(rows[:, None] >= 0, tl.dot(own_keys, queries) * scale, NO_LOGIT)
    return accumulate(out, total, peak, logits, less, own_values)


@triton.jit
def store_part(outs, totals, peaks, out, total, peak, head, part, parts, GROUP: tl.constexpr):
    lane = tl.arange(0, out.shape[1])
    own = (head * GROUP + lane) * parts + part
    tl.store(outs + own[None, :] * out.shape[0] + tl.arange(0, out.shape[0])[:, None], out, lane[None, :] < GROUP)
    tl.store(totals + own, total, lane < GROUP)
    tl.store(peaks + own, peak, lane < GROUP)


@triton.jit(do_not_specialize=["parts", "most_strata"])
def merge_parts_kernel(
    layouts, used_clusters, plans, outs, totals, peaks, takens, result, usage, parts, most_strata,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PARTS: tl.constexpr, PROXIES: tl.constexpr,
):  # fmt: skip
    """Bound by latency. A program takes one query."""
    query, part, coordinate = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS), tl.arange(0, SIZE)
    head, own, is_part = query // GROUP, query * parts + part, part < parts
    if not PROXIES:
        is_part &= (part == 0) | (part >= parts - most_strata)
    peak, total = tl.load(peaks + own, is_part, other=NO_LOGIT), tl.load(totals + own, is_part, other=0.0)
    out = tl.load(outs + own[:, None] * SIZE + coordinate[None, :], is_part[:, None], other=0.0)
    _, _, strata, _, _ = load_layout(layouts, head // HEADS)
    clusters = tl.load(used_clusters + head)
    plan, term = plans + head * PLAN_SIZE, tl.arange(0, 8)
    fixed, opened, real = tl.load(plan + FIXED), tl.load(plan + OPENED), tl.load(plan + REAL)
    taken = tl.load(takens + head * most_strata + part, part < most_strata, other=0)

    weights = tl.exp(peak - tl.max(peak, 0))
    whole = tl.sum(total * weights, 0)
    tl.store(result + query * SIZE + coordinate, tl.sum(out * weights[:, None], 0) / tl.where(whole == 0, 1.0, whole))
    terms = tl.where(term == 0, fixed + tl.sum(taken, 0), tl.where(term == 1, clusters, tl.where(term == 2, opened, 1)))
    terms = tl.where(term == 3, strata, terms) / tl.maximum(real, 1)
    tl.atomic_add(usage + query * 5 + term, terms.to(tl.float64), term < 5, sem="relaxed")
