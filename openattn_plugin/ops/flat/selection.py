"""Steps 3 to 5 in PyTorch: which rows each query head reads. No shape depends on a value, so nothing synchronises."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from openattn_plugin.kernels.constants import MAX_TOP_ROWS, NO_SCORE, SCORE_SHIFT, WEIGHT_SUM
from openattn_plugin.ops.flat.allocation import error_gate, water_fill
from openattn_plugin.ops.flat.codebook import FlatCodebook
from openattn_plugin.ops.gathering import Selection, gather_rows, sum_by_owner
from openattn_plugin.ops.index import Rows
from openattn_plugin.ops.usage import add_usage

if TYPE_CHECKING:
    from openattn_plugin.ops.flat.index import FlatIndex


def scan_codes(q: Tensor, codebook: FlatCodebook, codes: Tensor) -> Tensor:
    """int64 (batch, heads, rows): each row's logit, roughly, up to a factor and a shift."""
    weights = q.unflatten(1, (codes.shape[1], -1)) @ codebook.basis * codebook.code_step[:, :, None]
    weights = (weights / weights.abs().sum(-1, keepdim=True).clamp(min=1e-30) * WEIGHT_SUM).round().nan_to_num()
    return (weights @ codes.to(q.dtype).mT).flatten(1, 2).long() >> SCORE_SHIFT


def select_torch(q: Tensor, source: Rows, index: "FlatIndex", usage: Tensor) -> Selection:
    """For queries (batch, heads, head size) that include the softmax's scale."""
    (storage, _, codebook), (heads, clusters) = source, index.counts.shape[1:]
    own_clusters, top = index.layouts[:, 1:3].long().T[..., None, None]
    positions, labels = torch.arange(storage.length, device=q.device), index.labels[..., : storage.length].long()
    scores = scan_codes(q, codebook, index.codes[:, :, : storage.length]).where(labels >= 0, NO_SCORE)
    edge_rows = index.edge_rows(source).expand(-1, heads, -1)

    top_rows = (scores * 2**32 - positions).topk(min(MAX_TOP_ROWS, storage.length)).indices
    is_top = (positions[: top_rows.shape[-1]] < top) & (labels.gather(-1, top_rows) >= 0)
    scores.scatter_(-1, top_rows, scores.gather(-1, top_rows).masked_fill(is_top, NO_SCORE))
    top_rows, top_owners = top_rows.where(is_top, -1), labels.gather(-1, top_rows).where(is_top, -1)
    top_keys = gather_rows(storage.keys, top_rows)
    counts = index.counts - sum_by_owner(is_top.long()[..., None], top_owners, clusters)[..., 0]
    key_sums = index.sums[:, :, 0] - sum_by_owner(top_keys, top_owners, clusters)
    square_sums = index.sums[:, :, 1] - sum_by_owner(top_keys.square(), top_owners, clusters)

    fixed = (edge_rows >= 0).sum(-1, keepdim=True) + is_top.sum(-1, keepdim=True)
    real_rows = fixed + counts.sum(-1, keepdim=True)
    total = index.exact_allowance(real_rows, fixed, index.layouts[:, 1, None, None])
    quotas = water_fill(error_gate(q, counts, key_sums, square_sums), counts, total)
    rows, owners = _best_of_each_cluster(scores, labels, index.counts, quotas, index.most_chosen)

    exact, opened = fixed + quotas.sum(-1, keepdim=True), (index.counts * (quotas > 0)).sum(-1, keepdim=True)
    add_usage(usage, real_rows, exact, own_clusters, opened, torch.full_like(exact, storage.length))
    return Selection(
        torch.cat([edge_rows, top_rows, rows], dim=-1),
        torch.cat([torch.full_like(edge_rows, -1), top_owners, owners], dim=-1),
    )


def _best_of_each_cluster(scores: Tensor, labels: Tensor, counts: Tensor, quotas: Tensor, slots: int) -> Selection:
    """One stable sort ranks every cluster of every head, with ties going to the earlier position."""
    batch, heads, length = scores.shape
    clusters = counts.shape[-1]
    head = torch.arange(batch * heads, device=scores.device).view(batch, heads, 1)
    sort_keys = (head * (clusters + 1) + labels % (clusters + 1)) * 2**16 + (2**15 - 1 - scores)
    order = sort_keys.flatten().argsort(stable=True).view_as(scores) - head * length

    slot, ends = torch.arange(slots, device=scores.device).repeat(batch, heads, 1), quotas.cumsum(-1)
    owners = torch.searchsorted(ends, slot, right=True).clamp(max=clusters - 1)
    places = slot + (counts.cumsum(-1) - counts - (ends - quotas)).gather(-1, owners)
    is_used = slot < ends[..., -1:]
    return Selection(order.gather(-1, places.clamp(max=length - 1)).where(is_used, -1), owners.where(is_used, -1))
