"""Which tokens each query head reads, in PyTorch. No shape depends on a value, so nothing synchronises."""

import torch
from torch import Tensor

from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.flat.allocation import error_gate, water_fill
from openattn_plugin.cluster_index.flat.codebook import FlatCodebook
from openattn_plugin.cluster_index.flat.tables import FlatTables
from openattn_plugin.cluster_index.gathering import Selection, sum_by_cluster
from openattn_plugin.cluster_index.usage import add_usage
from openattn_plugin.kernels.constants import MAX_TOP_TOKENS, NO_SCORE, SCORE_SHIFT, WEIGHT_SUM
from openattn_plugin.kernels.kv_view import KVView
from sparseattn_core.precision import at_least_float32


def scan_codes(q: Tensor, codebook: FlatCodebook, codes: Tensor) -> Tensor:
    """int64 (batch, heads, tokens): each token's logit, roughly, up to a factor and a shift."""
    weights = q.unflatten(1, (codes.shape[1], -1)) @ codebook.basis * codebook.code_step[:, :, None]
    weights = (weights / weights.abs().sum(-1, keepdim=True).clamp(min=1e-30) * WEIGHT_SUM).round().nan_to_num()
    return (weights @ codes.to(q.dtype).mT).flatten(1, 2).long() >> SCORE_SHIFT


def select_torch(q: Tensor, index: FlatTables, kv: KVView, batch: DecodeBatch, usage: Tensor) -> Selection:
    """For queries (batch, heads, head dim) that include the softmax's scale."""
    seq_len, (num_heads, num_clusters) = max(batch.host_lens), index.counts.shape[1:]
    fitted_clusters, top = index.layouts[:, 1:3].long().T[..., None, None]
    positions, labels = torch.arange(seq_len, device=q.device), index.labels[..., :seq_len].long()
    scores = scan_codes(q, index.codebook, index.codes[:, :, :seq_len]).where(labels >= 0, NO_SCORE)
    fixed_tokens = index.fixed_positions(batch).expand(-1, num_heads, -1)

    top_tokens = (scores * 2**32 - positions).topk(min(MAX_TOP_TOKENS, seq_len)).indices
    is_top = (positions[: top_tokens.shape[-1]] < top) & (labels.gather(-1, top_tokens) >= 0)
    scores.scatter_(-1, top_tokens, scores.gather(-1, top_tokens).masked_fill(is_top, NO_SCORE))
    top_tokens, top_clusters = top_tokens.where(is_top, -1), labels.gather(-1, top_tokens).where(is_top, -1)
    top_keys = at_least_float32(kv.gather(kv.keys, top_tokens))
    counts = index.counts - sum_by_cluster(is_top.long()[..., None], top_clusters, num_clusters)[..., 0]
    key_sums = index.sums[:, :, 0] - sum_by_cluster(top_keys, top_clusters, num_clusters)
    square_sums = index.sums[:, :, 1] - sum_by_cluster(top_keys.square(), top_clusters, num_clusters)

    num_fixed = (fixed_tokens >= 0).sum(-1, keepdim=True) + is_top.sum(-1, keepdim=True)
    num_valid = num_fixed + counts.sum(-1, keepdim=True)
    total = index.allowance(num_valid, num_fixed, index.layouts[:, 1, None, None])
    quotas = water_fill(error_gate(q, counts, key_sums, square_sums), counts, total)
    chosen, clusters_read = _best_of_each_cluster(scores, labels, index.counts, quotas, index.max_chosen)

    exact, opened = num_fixed + quotas.sum(-1, keepdim=True), (index.counts * (quotas > 0)).sum(-1, keepdim=True)
    add_usage(usage, num_valid, exact, fitted_clusters, opened, torch.full_like(exact, seq_len))
    return Selection(
        torch.cat([fixed_tokens, top_tokens, chosen], dim=-1),
        torch.cat([torch.full_like(fixed_tokens, -1), top_clusters, clusters_read], dim=-1),
    )


def _best_of_each_cluster(scores: Tensor, labels: Tensor, counts: Tensor, quotas: Tensor, max_chosen: int) -> Selection:
    """One stable sort ranks every cluster of every head, with ties going to the earlier position."""
    batch_size, num_heads, seq_len = scores.shape
    num_clusters = counts.shape[-1]
    head = torch.arange(batch_size * num_heads, device=scores.device).view(batch_size, num_heads, 1)
    sort_keys = (head * (num_clusters + 1) + labels % (num_clusters + 1)) * 2**16 + (2**15 - 1 - scores)
    order = sort_keys.flatten().argsort(stable=True).view_as(scores) - head * seq_len

    item, ends = torch.arange(max_chosen, device=scores.device).repeat(batch_size, num_heads, 1), quotas.cumsum(-1)
    clusters_read = torch.searchsorted(ends, item, right=True).clamp(max=num_clusters - 1)
    places = item + (counts.cumsum(-1) - counts - (ends - quotas)).gather(-1, clusters_read)
    is_used = item < ends[..., -1:]
    return Selection(
        order.gather(-1, places.clamp(max=seq_len - 1)).where(is_used, -1), clusters_read.where(is_used, -1)
    )
