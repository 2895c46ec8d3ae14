"""What steps have read, summed on the device so that no step waits for it.

Each step adds five terms to a tensor (batch, heads, 5), each divided by the sequence's valid tokens: the exact tokens,
the clusters, the members of the opened clusters, the flat search's scanned tokens or the other's splits, and 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from openattn_plugin.cluster_index.per_sequence import persistent_tensors


class HeadShape(NamedTuple):
    group: int  # Query heads for each KV head.
    head_dim: int
    element_bytes: int

    @property
    def token_bytes(self) -> int:
        return 2 * self.head_dim * self.element_bytes


def new_usage(q: Tensor) -> Tensor:
    with persistent_tensors(q.device):  # Apple's GPUs have no float64.
        return q.new_zeros(*q.shape[:2], 5, dtype=torch.float32 if q.is_mps else torch.float64)


def add_usage(usage: Tensor, num_valid: Tensor, *first_terms: Tensor) -> None:
    """Each of the four terms broadcasts to (batch, heads, 1), or to (batch, KV heads, 1) if a group shares reads."""
    terms = torch.cat(torch.broadcast_tensors(*first_terms, torch.ones_like(first_terms[0])), dim=-1)
    usage.unflatten(1, (terms.shape[1], -1)).add_((terms / num_valid.clamp(min=1))[:, :, None])
