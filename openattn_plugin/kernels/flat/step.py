"""The launches of one decode step. No grid or argument depends on the length, so a CUDA graph can replay them."""

import torch
import triton
from torch import Tensor

from openattn_plugin.kernels.addressing import padded
from openattn_plugin.kernels.flat.attention import logits_kernel, merge_kernel, softmax_kernel, values_kernel
from openattn_plugin.kernels.flat.best_tokens import best_tokens_kernel
from openattn_plugin.kernels.flat.fixed_tokens import fixed_tokens_kernel
from openattn_plugin.kernels.flat.gate import CLUSTERS_EACH, gate_kernel
from openattn_plugin.kernels.flat.quotas import quotas_kernel
from openattn_plugin.kernels.flat.scan import scan
from openattn_plugin.kernels.flat.shapes import TOP_ITEMS, IndexTensors
from openattn_plugin.kernels.kv_view import KVView

# The fastest on an H200 at Llama-3.1-8B's shape, where a head opens some 25 clusters of some 700 tokens.
_BEST_TOKENS_PROGRAMS = 32
_BEST_TOKENS = {"TILE": 1024, "num_warps": 4, "num_stages": 1}
_GATHER = {"TILE": 64, "num_warps": 2}


def step_triton(
    q: Tensor,
    scale: float,
    index: IndexTensors,
    kv: KVView,
    seq_lens: Tensor,
    valid_mask: Tensor,
    usage: Tensor,
    *,
    max_chosen: int,
    max_recent: int,
    proxies: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the tokens read (batch, heads, items) with -1 in gaps, and the items in use (batch, heads)."""
    (batch_size, num_heads, clusters), (_, num_kv_heads, capacity, head_dim) = index.counts.shape, kv.shape
    programs, group, max_sinks = batch_size * num_heads, num_heads // num_kv_heads, index.sinks.shape[1]
    edge_items = max(triton.next_power_of_2(max_sinks + max_recent), 32)
    fixed_items = edge_items + TOP_ITEMS.value
    width = triton.cdiv(fixed_items + max_chosen, 16) * 16

    def scratch(length: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return q.new_empty(batch_size, num_heads, length, dtype=dtype)

    scores, tile_bests = scan(q, index, seq_lens)

    left, logit_sums, log_errors = scratch(clusters), scratch(clusters, torch.float32), scratch(clusters, torch.float32)
    gate_kernel[triton.cdiv(clusters, CLUSTERS_EACH.value), programs](
        q, index.counts, index.sums, left, logit_sums, log_errors, scale, clusters, HEAD_DIM=head_dim
    )

    tokens, owners, fixed_counts = scratch(width), scratch(width), scratch(1)
    fixed_tokens_kernel[(programs,)](
        q, kv.keys, seq_lens, valid_mask, index.layouts, index.sinks, index.labels, index.counts,
        index.sums, scores, tile_bests, left, logit_sums, log_errors, tokens, owners, fixed_counts,
        scale, capacity, valid_mask.stride(0), clusters, max_sinks, width,
        NUM_HEADS=num_heads, GROUP=group, HEAD_DIM=head_dim, EDGE_ITEMS=edge_items,
        TILES=max(padded(tile_bests.shape[-1]), 512),
        num_warps=8,
    )  # fmt: skip

    quotas, quota_ends, opened, opened_counts, num_items = map(scratch, (clusters, clusters, clusters, 1, 1))
    quotas_kernel[(programs,)](
        seq_lens, index.layouts, index.counts, left, log_errors, fixed_counts,
        quotas, quota_ends, opened, opened_counts, num_items, usage, clusters, max_chosen,
        NUM_HEADS=num_heads, CLUSTERS=padded(clusters), FIXED_ITEMS=fixed_items, num_warps=1,
    )  # fmt: skip

    list_len = index.members.shape[-1]
    best_tokens_kernel[min(clusters, _BEST_TOKENS_PROGRAMS), programs](
        scores, index.members, index.starts, index.counts, quotas, quota_ends, opened, opened_counts,
        scratch(list_len, torch.int16), tokens, owners, capacity, clusters, list_len, width,
        FIXED_ITEMS=fixed_items, **_BEST_TOKENS,
    )  # fmt: skip

    weights, sum_weights, denominators = (scratch(length, torch.float32) for length in (width, clusters, 1))
    token_splits = triton.cdiv(width, _GATHER["TILE"])
    logits_kernel[token_splits, programs](
        q, kv.keys, tokens, num_items, weights, scale, capacity, width, GROUP=group, HEAD_DIM=head_dim, **_GATHER
    )
    softmax_kernel[(programs,)](
        weights, owners, num_items, left, logit_sums, quotas, quota_ends, scratch(width, torch.float64),
        sum_weights, denominators, clusters, width,
        CLUSTERS=padded(clusters), FIXED_ITEMS=fixed_items, PROXIES=proxies, num_warps=8,
    )  # fmt: skip
    count = token_splits + proxies * triton.cdiv(clusters, _GATHER["TILE"] // 2)
    partials, result = scratch(count * head_dim, torch.float32), torch.empty_like(q)
    values_kernel[count, programs](
        kv.values, index.sums, tokens, num_items, weights, sum_weights, partials, capacity, clusters, width,
        GROUP=group, HEAD_DIM=head_dim, **_GATHER,
    )  # fmt: skip
    merge_kernel[(programs,)](partials, denominators, result, count, HEAD_DIM=head_dim)
    return result, tokens, num_items[..., 0]
