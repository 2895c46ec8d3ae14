"""Step 2: Lloyd's algorithm on points (heads, rows, rank)."""

import torch
from torch import Tensor

from sparseattn_core.backends import Backend

_CHUNK_ELEMENTS = 2**24


def assign(points: Tensor, centroids: Tensor, backend: Backend) -> tuple[Tensor, Tensor, Tensor]:
    """Each point's nearest centroid (heads, rows), and each cluster's sum of points and count."""
    if backend == "triton":
        from openattn_plugin.kernels.clustering import assign_triton

        return assign_triton(points, centroids)
    bias = -centroids.square().sum(-1)[:, None] / 2
    chunks = points.split(max(_CHUNK_ELEMENTS // bias.numel(), 1), dim=1)
    labels = torch.cat([torch.baddbmm(bias, chunk, centroids.mT).max(-1).indices for chunk in chunks], dim=1)
    sums = torch.zeros_like(centroids).scatter_add_(1, labels[..., None].expand_as(points), points)
    counts = torch.zeros_like(centroids[..., 0]).scatter_add_(1, labels, torch.ones_like(points[..., 0]))
    return labels, sums, counts


def fit_centroids(points: Tensor, clusters: int, rounds: int, backend: Backend) -> Tensor:
    """It starts from evenly spaced rows, so it is repeatable and leaves the random state alone."""
    starts = (2 * torch.arange(clusters, device=points.device) + 1) * points.shape[1] // (2 * clusters)
    centroids = points[:, starts]
    for _ in range(rounds):
        _, sums, counts = assign(points, centroids, backend)
        centroids = torch.where(counts[..., None] > 0, sums / counts[..., None], centroids)
    return centroids
