"""The tokens that a step reads, in PyTorch."""

from typing import NamedTuple

from torch import Tensor


class Selection(NamedTuple):
    positions: Tensor  # (batch, heads, items), with -1 in gaps.
    clusters: Tensor  # (batch, heads, items): each token's cluster, or -1.


def sum_by_cluster(terms: Tensor, clusters: Tensor, num_clusters: int) -> Tensor:
    """Terms (batch, heads, items, width), summed for each cluster: (batch, heads, clusters, width)."""
    sums = terms.new_zeros(*clusters.shape[:2], num_clusters + 1, terms.shape[-1])
    return sums.scatter_add_(2, (clusters.long() + 1)[..., None].expand_as(terms), terms)[:, :, 1:]
