"""What steps have read.

Each step adds five terms to a tensor (batch, heads, 5) on the device, each divided by the sequence's real rows: the
exact rows, the clusters, the members of the clusters that were opened, a number of the search's own, and 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from openattn_plugin.ops.state import lasting


class Heads(NamedTuple):
    group: int  # Query heads for each KV head.
    size: int
    element_bytes: int

    @property
    def row_bytes(self) -> int:
        return 2 * self.size * self.element_bytes


def new_usage(q: Tensor) -> Tensor:
    with lasting(q.device):  # Apple's GPUs have no float64.
        return q.new_zeros(*q.shape[:2], 5, dtype=torch.float32 if q.is_mps else torch.float64)


def add_usage(usage: Tensor, real_rows: Tensor, exact: Tensor, clusters: Tensor, opened: Tensor, own: Tensor) -> None:
    """Each broadcasts to (batch, heads, 1), or to (batch, KV heads, 1) if a group shares its reads."""
    terms = torch.cat(torch.broadcast_tensors(exact, clusters, opened, own, torch.ones_like(exact)), dim=-1)
    usage.unflatten(1, (terms.shape[1], -1)).add_((terms / real_rows.clamp(min=1))[:, :, None])
