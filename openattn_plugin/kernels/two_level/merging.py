"""The end of a step. Bound by latency.

A program merges one query's parts: its edge rows, its tiles of proxies, and its strata. A stratum weighs each row by
its own weight less its cluster's, since the proxy stands for the whole cluster, so its total may be negative. One more
program for each head may bring the index up to the next step, while the strata are still being read.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.chaining import wait_for_previous
from openattn_plugin.kernels.parts import merge_parts
from openattn_plugin.kernels.shapes import load_layout
from openattn_plugin.kernels.two_level.join import join_row
from openattn_plugin.kernels.two_level.records import FIXED, IN_USE, OPENED, REAL, load_plan
from sparseattn_core.jit import with_fp_fusion


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters", "pool", "parts", "most_strata"])
def merge_parts_kernel(
    joined, layouts, plans, outs, totals, peaks, takens, result, usage,
    capacity, real_stride, clusters, pool, parts, most_strata,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PARTS: tl.constexpr, PROXIES: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1).to(tl.int64)
    if tl.program_id(0) == GROUP:
        join_row(joined, layouts, head, -1, capacity, real_stride, clusters, pool, HEADS, SIZE)
    else:
        query, part = head * GROUP + tl.program_id(0), tl.arange(0, PARTS)
        _, _, strata, _, _ = load_layout(layouts, head // HEADS)
        fixed, opened = load_plan(plans, head, FIXED), load_plan(plans, head, OPENED)
        real, in_use = load_plan(plans, head, REAL), load_plan(plans, head, IN_USE)
        is_part = part < parts
        if not PROXIES:
            is_part &= (part == 0) | (part >= parts - most_strata)
        wait_for_previous(CHAINED)
        taken = tl.load(takens + head * most_strata + part, part < most_strata, other=0)
        merge_parts(outs, totals, peaks, result, query, parts, is_part, SIZE)

        term = tl.arange(0, 8)
        terms = tl.where(term == 0, fixed + tl.sum(taken, 0), tl.where(term == 1, in_use, 1))
        terms = tl.where(term == 2, opened, tl.where(term == 3, strata, terms)) / tl.maximum(real, 1)
        tl.atomic_add(usage + query * 5 + term, terms.to(tl.float64), term < 5, sem="relaxed")
