"""Lloyd's algorithm on points (heads, rows, rank), and the members and sums of the clusters that it gives."""

import torch
from torch import Tensor

from openattn_plugin.ops.state import wide
from openattn_plugin.ops.storage import Storage
from sparseattn_core.backends import Backend
from sparseattn_core.devices import chunk_rows


def nearest(points: Tensor, centroids: Tensor, is_used: Tensor | None = None) -> Tensor:
    """Labels (heads, rows). With no centroid in use, they are 0."""
    bias = -centroids.square().sum(-1) / 2
    bias = (bias if is_used is None else bias.where(is_used, -torch.inf))[:, None]
    chunks = points.split(chunk_rows(bias.numel(), points.device), dim=1)
    return torch.cat([torch.baddbmm(bias, chunk, centroids.mT).max(-1).indices for chunk in chunks], dim=1)


def sum_by_label(terms: Tensor, labels: Tensor, clusters: int) -> tuple[Tensor, Tensor]:
    """Sums (heads, clusters, size) and counts. A product does it, since scattering isn't repeatable on a GPU."""
    sums, counts = terms.new_zeros(len(terms), clusters, terms.shape[-1]), terms.new_zeros(len(terms), clusters)
    step = chunk_rows(counts.numel(), terms.device)
    for own_terms, own_labels in zip(terms.split(step, dim=1), labels.split(step, dim=1), strict=True):
        one_hot = terms.new_zeros(*own_labels.shape, clusters).scatter_(-1, own_labels[..., None], 1)
        sums.baddbmm_(one_hot.mT, own_terms)
        counts += one_hot.sum(1)
    return sums, counts


def assign(points: Tensor, centroids: Tensor, backend: Backend) -> tuple[Tensor, Tensor, Tensor]:
    """Each point's nearest centroid, and each cluster's sum and count."""
    if backend == "triton":
        from openattn_plugin.kernels.clustering import assign_triton

        return assign_triton(points, centroids)
    labels = nearest(points, centroids)
    return labels, *sum_by_label(points, labels, centroids.shape[1])


def evenly_spaced(points: Tensor, count: int) -> Tensor:
    """Where k-means starts, so that it is repeatable and leaves the random state alone."""
    return points[:, (2 * torch.arange(count, device=points.device) + 1) * points.shape[1] // (2 * count)]


def fit_centroids(points: Tensor, clusters: int, rounds: int, backend: Backend) -> Tensor:
    centroids = evenly_spaced(points, clusters)
    for _ in range(rounds):
        _, sums, counts = assign(points, centroids, backend)
        centroids = torch.where(counts[..., None] > 0, sums / counts[..., None], centroids)
    return centroids


def group_members(
    storage: Storage, labels: Tensor, clusters: int, backend: Backend
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From int16 labels (batch, heads, capacity), with -1 for no cluster: the positions in the order of their
    clusters, each cluster's start among them, its count, and its sums of k, k² and v."""
    ranked, order = labels.sort(stable=True)
    edges = torch.arange(clusters + 1, dtype=torch.int16, device=labels.device).repeat(*labels.shape[:2], 1)
    bounds = torch.searchsorted(ranked, edges, out_int32=True)
    members, starts, counts = order.int(), bounds[..., :-1].contiguous(), bounds.diff()
    if backend == "triton":
        from openattn_plugin.kernels.clustering import cluster_sums_triton

        return members, starts, counts, cluster_sums_triton(storage.keys, storage.values, members, starts, counts)
    return members, starts, counts, _cluster_sums(*storage.in_use(), labels, clusters)


def _cluster_sums(keys: Tensor, values: Tensor, labels: Tensor, clusters: int) -> Tensor:
    batch, kv_heads, length, size = keys.shape
    group = labels.shape[1] // kv_heads
    sums = wide(keys.new_zeros(batch, kv_heads * group, clusters + 1, 3 * size))  # The first takes the label -1.
    for sequence in range(batch):
        for kv_head in range(kv_heads):
            k, v = wide(keys[sequence, kv_head]), wide(values[sequence, kv_head])
            terms = torch.cat([k, k.square(), v], dim=-1)
            for head in range(kv_head * group, (kv_head + 1) * group):
                sums[sequence, head].index_add_(0, labels[sequence, head, :length].long() + 1, terms)
    return sums[:, :, 1:].unflatten(-1, (3, size)).transpose(2, 3).contiguous()
