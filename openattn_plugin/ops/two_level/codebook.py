"""Clusters that a KV head's queries share, and the 4-bit codes of keys less their cluster's centre."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin.kernels.constants import CODE_LIMIT, DIRECTIONS, SAMPLE_ROWS, STRAYS
from openattn_plugin.ops.clustering import evenly_spaced, fit_centroids, nearest, sum_by_label
from openattn_plugin.ops.codebook import Codebook, Shapes, most_clusters
from openattn_plugin.ops.layout import Layout
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.state import wide
from openattn_plugin.ops.subspace import leading_eigenpairs
from sparseattn_core.backends import Backend
from sparseattn_core.devices import chunk_rows

_REACH = 1.75  # Times the mean squared distance of a cluster's rows.
_LEAST_WEIGHT = 0.01


@dataclass
class SharedCodebook(Codebook):
    """Keys are as far apart as queries see them, by the square root of M, since M itself is trusted too far by later
    queries. Its diagonal and its leading directions stand for it, so that a step reads no matrix."""

    weights: Tensor  # (batch, KV heads, head size): how large the queries are in each coordinate, relatively.
    directions: Tensor  # (batch, KV heads, head size, DIRECTIONS)
    centres: Tensor  # (batch, KV heads, clusters, head size). That of the strays is the mean key.
    reaches: Tensor  # (batch, KV heads, clusters): squared distances.

    @staticmethod
    def shapes(keys: Tensor, heads: int, layouts: tuple[Layout, ...], settings: Settings) -> Shapes:
        batch, kv_heads, _, size = keys.shape
        clusters = batch, kv_heads, most_clusters(layouts)
        metric = {"weights": (batch, kv_heads, size), "directions": (batch, kv_heads, size, min(DIRECTIONS, size))}
        return {**metric, "centres": (*clusters, size), "reaches": clusters}

    def scales(self) -> Tensor:
        return self.weights

    def label(self, sequence: int, keys: Tensor, rows: Tensor, clusters: int, backend: Backend) -> Tensor:
        """The nearest cluster of `rows` of `keys` (KV heads, capacity, head size), or the strays if it is too far."""
        centres = wide(self.centres[sequence, :, :clusters].to(keys.dtype)).contiguous()  # As the codes have them.
        known = keys, rows, centres, self.weights[sequence], self.directions[sequence]
        if backend == "triton":
            from openattn_plugin.kernels.two_level.building import nearest_triton

            labels, distances = nearest_triton(*known)
        else:
            labels, distances = _nearest_centres(*known)
        return labels.where(distances <= self.reaches[sequence].gather(1, labels), STRAYS)

    def _fit_sequence(
        self,
        sequence: int,
        keys: Tensor,
        rows: Tensor,
        moments: Tensor,
        clusters: int,
        settings: Settings,
        backend: Backend,
    ) -> None:
        moments = moments.unflatten(0, (len(keys), -1)).mean(1)
        moments = (moments / moments.diagonal(dim1=1, dim2=2).amax(-1)[:, None, None]).nan_to_num(0)
        values, vectors = leading_eigenpairs(moments, DIRECTIONS)
        self.weights[sequence] = weights = moments.diagonal(dim1=1, dim2=2).clamp(min=_LEAST_WEIGHT**2).sqrt()
        self.directions[sequence] = directions = vectors * values[:, None] ** 0.25
        if len(rows) > SAMPLE_ROWS:
            rows = rows[_sample(len(rows), rows.device)]
        sample, rounds = wide(keys[:, rows]), settings.lloyd_rounds
        mean = sample.mean(1, keepdim=True)
        if backend == "triton":
            from openattn_plugin.kernels.two_level.building import fit_centres_triton

            starts = torch.cat([mean, evenly_spaced(sample, clusters - 1)], dim=1)
            centres, distances = fit_centres_triton(keys, rows, starts, weights, directions, rounds)
        else:
            centres, distances = _fit_centres(sample, mean, weights, directions, clusters, rounds)
        self.centres[sequence, :, :clusters], self.reaches[sequence, :, :clusters] = centres, _REACH * distances


def _fit_centres(
    keys: Tensor, mean: Tensor, weights: Tensor, directions: Tensor, clusters: int, rounds: int
) -> tuple[Tensor, Tensor]:
    """The centres, with the mean first, and their rows' mean squared distances."""
    points = _points(keys - mean, weights, directions)
    centroids = fit_centroids(points, clusters - 1, rounds, "torch")
    labels = nearest(points, centroids)
    distances = (points - centroids.take_along_dim(labels[..., None], 1)).square().sum(-1, keepdim=True)
    sums, counts = sum_by_label(distances, labels, clusters - 1)
    centres = mean + centroids[..., : keys.shape[-1]] / weights[:, None].sqrt()
    return torch.cat([mean, centres], dim=1), F.pad(sums[..., 0] / counts.clamp(min=1), (1, 0))


@functools.lru_cache(maxsize=16)  # Every layer asks for the same.
def _sample(rows: int, device: torch.device) -> Tensor:
    """Not by a stride, which a table's period could match."""
    shuffled = torch.randperm(rows, generator=torch.Generator().manual_seed(0), device="cpu")
    return shuffled[:SAMPLE_ROWS].sort().values.to(device)


def _points(keys: Tensor, weights: Tensor, directions: Tensor) -> Tensor:
    return torch.cat([keys * weights[:, None].sqrt(), keys @ directions], dim=-1)


def _nearest_centres(
    keys: Tensor, rows: Tensor, centres: Tensor, weights: Tensor, directions: Tensor
) -> tuple[Tensor, Tensor]:
    mean, is_fitted = centres[:, STRAYS, None], torch.arange(centres.shape[1], device=keys.device) != STRAYS
    centroids, labels, distances = _points(centres - mean, weights, directions), [], []
    for own in rows.split(chunk_rows(keys.shape[0] * keys.shape[2], keys.device)):
        points = _points(keys[:, own] - mean, weights, directions)
        labels.append(nearest(points, centroids, is_fitted))
        distances.append(points.sub_(centroids.take_along_dim(labels[-1][..., None], 1)).square_().sum(-1))
    return torch.cat(labels, dim=1), torch.cat(distances, dim=1)


def encode(keys: Tensor, centres: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and steps of `keys` (..., rows, head size), each from its own centre, whose dtype the steps take.

    Byte j of a code has coordinate j, plus 7.5, in its low half, and coordinate j + d/2, less 0.5 and signed, in its
    high half.
    """
    gaps = (keys - centres).mul_(weights[..., None, :])
    steps = (gaps.abs().amax(-1) / CODE_LIMIT).to(centres.dtype)
    low, high = (gaps / steps[..., None]).nan_to_num_(0).floor_().clamp_(-8, 7).chunk(2, dim=-1)
    return (16 * high + low + 8).to(torch.int8), steps
