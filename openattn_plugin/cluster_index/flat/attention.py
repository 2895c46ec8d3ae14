"""The end of the paper's step in PyTorch: one softmax over the exact tokens and a proxy for each cluster's others."""

import math

import torch
from torch import Tensor

from openattn_plugin.cluster_index.base import ClusterIndex
from openattn_plugin.cluster_index.gathering import Selection, sum_by_cluster
from openattn_plugin.kernels.kv_view import KVView
from sparseattn_core.precision import at_least_float32


def attend_torch(q: Tensor, index: ClusterIndex, kv: KVView, selection: Selection, proxies: bool) -> Tensor:
    """For queries (batch, heads, head dim) that include the softmax's scale."""
    positions, clusters = selection
    values = at_least_float32(kv.gather(kv.values, positions))
    exact_logits = at_least_float32(kv.gather(kv.keys, positions)) @ q[..., None]
    logits = exact_logits.masked_fill(positions[..., None] < 0, -math.inf)
    if proxies:
        num_clusters = index.counts.shape[-1]
        unread = index.counts[..., None] - sum_by_cluster(torch.ones_like(exact_logits), clusters, num_clusters)
        logit_sums = index.sums[:, :, 0] @ q[..., None] - sum_by_cluster(exact_logits, clusters, num_clusters)
        value_sums = index.sums[:, :, 2] - sum_by_cluster(values, clusters, num_clusters)
        logits = torch.cat([logits, logit_sums / unread.clamp(min=1) + unread.log()], dim=2)
        values = torch.cat([values, value_sums / unread.clamp(min=1)], dim=2)
    # A sequence that is all padding so far has no logits, and gets zeros.
    return (logits.mT.clamp(min=-1e30).softmax(-1) @ values)[:, :, 0]
