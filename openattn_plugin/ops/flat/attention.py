"""Step 6 in PyTorch: one softmax over the exact rows and a proxy for what is left of each cluster."""

import math

import torch
from torch import Tensor

from openattn_plugin.ops.gathering import Selection, gather_rows, sum_by_owner
from openattn_plugin.ops.index import Index
from openattn_plugin.ops.storage import Storage


def attend_torch(q: Tensor, storage: Storage, index: Index, selection: Selection, proxies: bool) -> Tensor:
    """For queries (batch, heads, head size) that include the softmax's scale."""
    rows, owners = selection
    values = gather_rows(storage.values, rows)
    exact_logits = gather_rows(storage.keys, rows) @ q[..., None]
    logits = exact_logits.masked_fill(rows[..., None] < 0, -math.inf)
    if proxies:
        clusters = index.counts.shape[-1]
        left = index.counts[..., None] - sum_by_owner(torch.ones_like(exact_logits), owners, clusters)
        logit_sums = index.sums[:, :, 0] @ q[..., None] - sum_by_owner(exact_logits, owners, clusters)
        value_sums = index.sums[:, :, 2] - sum_by_owner(values, owners, clusters)
        logits = torch.cat([logits, logit_sums / left.clamp(min=1) + left.log()], dim=2)
        values = torch.cat([values, value_sums / left.clamp(min=1)], dim=2)
    # A sequence that is all padding so far has no logits, and gets zeros.
    return (logits.mT.clamp(min=-1e30).softmax(-1) @ values)[:, :, 0]
