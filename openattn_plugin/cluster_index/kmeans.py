"""Lloyd's algorithm on points (heads, tokens, rank), and the members and sums of the clusters that it gives."""

import functools

import torch
from torch import Tensor

from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.kernels.kv_view import KVView
from sparseattn_core.backends import Backend
from sparseattn_core.devices import chunk_rows
from sparseattn_core.precision import at_least_float32


def nearest(points: Tensor, centroids: Tensor, is_used: Tensor | None = None) -> Tensor:
    """Labels (heads, tokens). With no centroid in use, they are 0."""
    bias = -centroids.square().sum(-1) / 2
    bias = (bias if is_used is None else bias.where(is_used, -torch.inf))[:, None]
    chunks = points.split(chunk_rows(bias.numel(), points.device), dim=1)
    return torch.cat([torch.baddbmm(bias, chunk, centroids.mT).max(-1).indices for chunk in chunks], dim=1)


def sum_by_label(terms: Tensor, labels: Tensor, num_clusters: int) -> tuple[Tensor, Tensor]:
    """Sums (heads, clusters, size) and counts. A product does it, since scattering isn't repeatable on a GPU."""
    sums, counts = terms.new_zeros(len(terms), num_clusters, terms.shape[-1]), terms.new_zeros(len(terms), num_clusters)
    chunk_len = chunk_rows(counts.numel(), terms.device)
    for chunk, chunk_labels in zip(terms.split(chunk_len, dim=1), labels.split(chunk_len, dim=1), strict=True):
        one_hot = terms.new_zeros(*chunk_labels.shape, num_clusters).scatter_(-1, chunk_labels[..., None], 1)
        sums.baddbmm_(one_hot.mT, chunk)
        counts += one_hot.sum(1)
    return sums, counts


def assign(points: Tensor, centroids: Tensor, backend: Backend) -> tuple[Tensor, Tensor, Tensor]:
    """Each point's nearest centroid, and each cluster's sum and count."""
    if backend == "triton":
        from openattn_plugin.kernels.kmeans import assign_triton

        return assign_triton(points, centroids)
    labels = nearest(points, centroids)
    return labels, *sum_by_label(points, labels, centroids.shape[1])


def evenly_spaced(points: Tensor, count: int) -> Tensor:
    """Where k-means starts, so that it is repeatable and leaves the random state alone."""
    return points[:, (2 * torch.arange(count, device=points.device) + 1) * points.shape[1] // (2 * count)]


def sample_of(positions: Tensor, size: int) -> Tensor:
    """At most `size` of them, in order, and the same each time. Not by a stride, which a table's period could match."""
    return positions[_sample(len(positions), size, positions.device)] if len(positions) > size else positions


@functools.lru_cache(maxsize=32)  # Every layer asks for the same.
def _sample(count: int, size: int, device: torch.device) -> Tensor:
    shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")
    return shuffled[:size].sort().values.to(device)


def fit_centroids(points: Tensor, num_clusters: int, rounds: int, backend: Backend) -> Tensor:
    centroids = evenly_spaced(points, num_clusters)
    for _ in range(rounds):
        _, sums, counts = assign(points, centroids, backend)
        centroids = torch.where(counts[..., None] > 0, sums / counts[..., None], centroids)
    return centroids


def group_members(kv: KVView, batch: DecodeBatch, labels: Tensor, num_clusters: int) -> tuple[Tensor, ...]:
    """From int16 labels (slots, heads, capacity), with -1 for no cluster: the positions in the order of their clusters,
    each cluster's start among them, its count, and its sums of k, k² and v."""
    ranked, order = labels.sort(stable=True)
    edges = torch.arange(num_clusters + 1, dtype=torch.int16, device=labels.device).repeat(*labels.shape[:2], 1)
    bounds = torch.searchsorted(ranked, edges, out_int32=True)
    members, starts, counts = order.int(), bounds[..., :-1].contiguous(), bounds.diff()
    if batch.backend == "triton":
        from openattn_plugin.kernels.kmeans import cluster_sums_triton

        return members, starts, counts, cluster_sums_triton(kv, members, starts, counts)
    return members, starts, counts, _cluster_sums(kv, batch.host_lens, labels, num_clusters)


def _cluster_sums(kv: KVView, seq_lens: tuple[int, ...], labels: Tensor, num_clusters: int) -> Tensor:
    (num_slots, num_heads, _), (_, num_kv_heads, _, head_dim) = labels.shape, kv.shape
    sums = at_least_float32(
        kv.keys.new_zeros(num_slots, num_heads, num_clusters + 1, 3 * head_dim)
    )  # The first is -1's.
    group = num_heads // num_kv_heads
    for slot, seq_len in enumerate(seq_lens):
        keys, values = (kv.read(x, slot, torch.arange(seq_len, device=x.device)) for x in (kv.keys, kv.values))
        for kv_head in range(num_kv_heads):
            k, v = at_least_float32(keys[kv_head]), at_least_float32(values[kv_head])
            terms = torch.cat([k, k.square(), v], dim=-1)
            for head in range(kv_head * group, (kv_head + 1) * group):
                sums[slot, head].index_add_(0, labels[slot, head, :seq_len].long() + 1, terms)
    return sums[:, :, 1:].unflatten(-1, (3, head_dim)).transpose(2, 3).contiguous()
