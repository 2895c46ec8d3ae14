"""A step's last kernel. Bound by latency.

A program merges one query's partial results: of its sink and recent tokens, its tiles of proxies, and its splits. A
proxy stands for its whole cluster, so a split weighs each token by its weight less its proxy's, and its denominator
may be negative. One more program for each head may prepare the index for the next step, while the splits are read.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.addressing import load_layout, locate
from openattn_plugin.kernels.pdl import wait_for_previous
from openattn_plugin.kernels.softmax import merge_partials
from openattn_plugin.kernels.two_level.join import join_token
from openattn_plugin.kernels.two_level.records import NUM_FIXED, NUM_VALID, OPENED_TOKENS, USED_CLUSTERS, load_counter
from sparseattn_core.jit import with_fp_fusion


@with_fp_fusion
@triton.jit(do_not_specialize=["num_clusters", "num_pages", "num_partials", "max_splits"])
def merge_partials_kernel(
    index, kv, slots, seq_lens, valid_mask, counters, partials, num_chosen, result, usage,
    mask_stride, num_clusters, num_pages, num_partials, max_splits,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PARTIALS: tl.constexpr, PROXIES: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1).to(tl.int64)
    slot, kv_head, index_head = locate(slots, head, KV_HEADS)
    if tl.program_id(0) == GROUP:
        next_len, slot_mask = tl.load(seq_lens + slot) + 1, valid_mask + slot * mask_stride
        join_token(index, kv, slot, kv_head, index_head, next_len, slot_mask, num_clusters, num_pages, HEAD_DIM)
    else:
        query, number = head * GROUP + tl.program_id(0), tl.arange(0, PARTIALS)
        _, _, num_splits, _, _ = load_layout(index.layouts, slot)
        num_fixed, opened = load_counter(counters, head, NUM_FIXED), load_counter(counters, head, OPENED_TOKENS)
        num_valid, in_use = load_counter(counters, head, NUM_VALID), load_counter(counters, head, USED_CLUSTERS)
        is_used = number < num_partials
        if not PROXIES:
            is_used &= (number == 0) | (number >= num_partials - max_splits)
        wait_for_previous(USE_PDL)
        taken = tl.load(num_chosen + head * max_splits + number, number < max_splits, other=0)
        merge_partials(partials, result, query, num_partials, is_used, HEAD_DIM)

        term = tl.arange(0, 8)  # The five of `cluster_index.usage`.
        terms = tl.where(term == 0, num_fixed + tl.sum(taken, 0), tl.where(term == 1, in_use, 1))
        terms = tl.where(term == 2, opened, tl.where(term == 3, num_splits, terms)) / tl.maximum(num_valid, 1)
        tl.atomic_add(usage + query * 5 + term, terms.to(tl.float64), term < 5, sem="relaxed")
