"""The rows that a step reads, in PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from openattn_plugin.ops.state import wide


class Selection(NamedTuple):
    rows: Tensor  # (batch, heads, slots): positions, or -1.
    owners: Tensor  # (batch, heads, slots): each row's cluster, or -1.


def gather_rows(stored: Tensor, rows: Tensor) -> Tensor:
    """Rows (batch, heads, slots) of keys or values, in at least float32, with zeros for -1."""
    batch, kv_heads, capacity, size = stored.shape
    first_rows = torch.arange(batch * kv_heads, device=rows.device)[:, None] * capacity
    places = rows.clamp(min=0).reshape(batch * kv_heads, -1) + first_rows
    gathered = stored.view(-1, size).index_select(0, places.flatten()).view(*rows.shape, size)
    return wide(gathered).where(rows[..., None] >= 0, 0)


def sum_by_owner(terms: Tensor, owners: Tensor, clusters: int) -> Tensor:
    """Terms (batch, heads, slots, size), summed for each cluster: (batch, heads, clusters, size)."""
    sums = terms.new_zeros(*owners.shape[:2], clusters + 1, terms.shape[-1])
    return sums.scatter_add_(2, (owners.long() + 1)[..., None].expand_as(terms), terms)[:, :, 1:]
