"""Steps 3 to 5 in PyTorch: which rows each query head reads. No shape depends on a value, so nothing synchronises."""

from typing import NamedTuple

import torch
from torch import Tensor

from openattn_plugin.ops.allocation import error_gate, water_fill
from openattn_plugin.ops.cluster_index import ClusterIndex
from openattn_plugin.ops.codebook import Codebook
from openattn_plugin.ops.layout import MILLION
from openattn_plugin.ops.settings import MAX_TOP_ROWS
from openattn_plugin.ops.state import wide
from openattn_plugin.ops.storage import Storage

# A query's weights sum to this in magnitude, so that a score, less five bits, fits in 16. Its steps are then some
# twenty times finer than the codes' own rounding, and integers rank alike on every device.
WEIGHT_SUM = 8192
SCORE_SHIFT = 5
NO_SCORE = -(2**15)


class Selection(NamedTuple):
    rows: Tensor  # (batch, heads, slots): positions, or -1.
    owners: Tensor  # (batch, heads, slots): each row's cluster, or -1.


def gather_rows(stored: Tensor, rows: Tensor) -> Tensor:
    """Rows (batch, heads, slots) of keys or values, in at least float32, with zeros for -1."""
    batch, kv_heads, capacity, size = stored.shape
    first_rows = torch.arange(batch * kv_heads, device=rows.device)[:, None] * capacity
    places = rows.clamp(min=0).view(batch * kv_heads, -1) + first_rows
    return (
        wide(stored.view(-1, size).index_select(0, places.flatten()))
        .view(*rows.shape, size)
        .where(rows[..., None] >= 0, 0)
    )


def sum_by_owner(terms: Tensor, owners: Tensor, clusters: int) -> Tensor:
    """Terms (batch, heads, slots, size), summed for each cluster: (batch, heads, clusters, size)."""
    sums = terms.new_zeros(*owners.shape[:2], clusters + 1, terms.shape[-1])
    return sums.scatter_add_(2, (owners.long() + 1)[..., None].expand_as(terms), terms)[:, :, 1:]


def scan_codes(q: Tensor, codebook: Codebook, codes: Tensor) -> Tensor:
    """int64 (batch, heads, rows): each row's logit, roughly, up to a factor and a shift."""
    weights = q.unflatten(1, (codes.shape[1], -1)) @ codebook.basis * codebook.code_step[:, :, None]
    weights = (weights / weights.abs().sum(-1, keepdim=True).clamp(min=1e-30) * WEIGHT_SUM).round().nan_to_num()
    return (weights @ codes.to(q.dtype).mT).flatten(1, 2).long() >> SCORE_SHIFT


def select_torch(
    q: Tensor, storage: Storage, is_real: Tensor, codebook: Codebook, index: ClusterIndex, usage: Tensor
) -> Selection:
    """For queries (batch, heads, head size) that include the softmax's scale."""
    heads, clusters = index.counts.shape[1:]
    millionths, own_clusters, top, recent, first_member = index.layouts.long().T[..., None, None]
    positions, labels = torch.arange(storage.length, device=q.device), index.labels[..., : storage.length].long()
    scores = scan_codes(q, codebook, index.codes[:, :, : storage.length]).where(labels >= 0, NO_SCORE)

    newest = positions[-index.most_recent :]
    is_recent = (newest >= storage.length - recent) & (newest >= first_member) & is_real[:, None, newest]
    edge_rows = torch.cat([index.sinks[:, None], newest.where(is_recent, -1)], dim=-1).expand(-1, heads, -1)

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
    total = (real_rows * millionths // MILLION - fixed - (3 * own_clusters + 1) // 2).clamp(0, index.most_chosen)
    quotas = water_fill(error_gate(q, counts, key_sums, square_sums), counts, total)
    rows, owners = _best_of_each_cluster(scores, labels, index.counts, quotas, index.most_chosen)

    exact, opened = fixed + quotas.sum(-1, keepdim=True), (index.counts * (quotas > 0)).sum(-1, keepdim=True)
    terms = torch.broadcast_tensors(
        exact, own_clusters, opened, torch.full_like(exact, storage.length), torch.ones_like(exact)
    )
    usage += torch.cat(terms, dim=-1) / real_rows.clamp(min=1)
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
