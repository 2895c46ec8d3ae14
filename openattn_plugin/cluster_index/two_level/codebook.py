"""Clusters that a KV head's queries share, and the 4-bit codes of keys less their cluster's centre."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.codebook import Codebook, Shapes, max_clusters
from openattn_plugin.cluster_index.kmeans import evenly_spaced, fit_centroids, nearest, sample_of, sum_by_label
from openattn_plugin.cluster_index.layout import Layout
from openattn_plugin.cluster_index.subspace import leading_eigenpairs
from openattn_plugin.kernels.constants import CODE_LIMIT, DIRECTIONS, OUTLIERS, SAMPLE_TOKENS
from openattn_plugin.kernels.kv_view import KVView
from openattn_plugin.settings import Settings
from sparseattn_core.backends import Backend
from sparseattn_core.devices import chunk_rows
from sparseattn_core.precision import at_least_float32

_REACH = 1.75  # Times the mean squared distance of a cluster's tokens.
_LEAST_WEIGHT = 0.01


@dataclass
class TwoLevelCodebook(Codebook):
    """Keys are compared under the square root of the geometry M. M itself fits the prompt's queries too closely to
    serve later ones. Its diagonal and its leading directions stand for it, so that a step reads no matrix."""

    weights: Tensor  # (slots, KV heads, head dim): how large the queries are in each coordinate, relatively.
    directions: Tensor  # (slots, KV heads, head dim, DIRECTIONS)
    centres: Tensor  # (slots, KV heads, clusters, head dim). That of the outliers is the mean key.
    reaches: Tensor  # (slots, KV heads, clusters): a key beyond this squared distance is an outlier.

    @staticmethod
    def shapes(kv_shape: tuple[int, ...], num_heads: int, layouts: tuple[Layout, ...], settings: Settings) -> Shapes:
        batch_size, num_kv_heads, _, head_dim = kv_shape
        clusters = batch_size, num_kv_heads, max_clusters(layouts)
        metric = {
            "weights": (batch_size, num_kv_heads, head_dim),
            "directions": (batch_size, num_kv_heads, head_dim, min(DIRECTIONS, head_dim)),
        }
        return {**metric, "centres": (*clusters, head_dim), "reaches": clusters}

    def divisors(self) -> Tensor:
        return self.weights

    def label(self, slot: int, kv: KVView, positions: Tensor, num_clusters: int, backend: Backend) -> Tensor:
        """The nearest cluster of each key at `positions`, or the outliers if it is too far."""
        # Rounded to the keys' dtype, as the centres that the codes start from are.
        centres = at_least_float32(self.centres[slot, :, :num_clusters].to(kv.keys.dtype)).contiguous()
        arguments = kv.of_slot(slot), positions, centres, self.weights[slot], self.directions[slot]
        if backend == "triton":
            from openattn_plugin.kernels.two_level.building import nearest_triton

            labels, distances = nearest_triton(*arguments)
        else:
            labels, distances = _nearest_centres(*arguments)
        return labels.where(distances <= self.reaches[slot].gather(1, labels), OUTLIERS)

    def _fit_slot(self, slot: int, kv: KVView, positions: Tensor, moments: Tensor, batch: DecodeBatch) -> None:
        num_clusters, rounds = batch.layouts[slot].num_clusters, batch.settings.lloyd_rounds
        moments = moments.unflatten(0, (kv.shape[1], -1)).mean(1)
        moments = (moments / moments.diagonal(dim1=1, dim2=2).amax(-1)[:, None, None]).nan_to_num(0)
        values, vectors = leading_eigenpairs(moments, DIRECTIONS)
        self.weights[slot] = weights = moments.diagonal(dim1=1, dim2=2).clamp(min=_LEAST_WEIGHT**2).sqrt()
        self.directions[slot] = directions = vectors * values[:, None] ** 0.25
        positions = sample_of(positions, SAMPLE_TOKENS)
        sample = at_least_float32(kv.read(kv.keys, slot, positions))
        mean = sample.mean(1, keepdim=True)
        if batch.backend == "triton":
            from openattn_plugin.kernels.two_level.building import fit_centres_triton

            starts = torch.cat([mean, evenly_spaced(sample, num_clusters - 1)], dim=1)
            centres, distances = fit_centres_triton(kv.of_slot(slot), positions, starts, weights, directions, rounds)
        else:
            centres, distances = _fit_centres(sample, mean, weights, directions, num_clusters, rounds)
        self.centres[slot, :, :num_clusters], self.reaches[slot, :, :num_clusters] = centres, _REACH * distances


def _fit_centres(
    keys: Tensor, mean: Tensor, weights: Tensor, directions: Tensor, num_clusters: int, rounds: int
) -> tuple[Tensor, Tensor]:
    """The centres, with the mean first, and their tokens' mean squared distances."""
    points = _points(keys - mean, weights, directions)
    centroids = fit_centroids(points, num_clusters - 1, rounds, "torch")
    labels = nearest(points, centroids)
    distances = (points - centroids.take_along_dim(labels[..., None], 1)).square().sum(-1, keepdim=True)
    sums, counts = sum_by_label(distances, labels, num_clusters - 1)
    centres = mean + centroids[..., : keys.shape[-1]] / weights[:, None].sqrt()
    return torch.cat([mean, centres], dim=1), F.pad(sums[..., 0] / counts.clamp(min=1), (1, 0))


def _points(keys: Tensor, weights: Tensor, directions: Tensor) -> Tensor:
    return torch.cat([keys * weights[:, None].sqrt(), keys @ directions], dim=-1)


def _nearest_centres(
    kv: KVView, positions: Tensor, centres: Tensor, weights: Tensor, directions: Tensor
) -> tuple[Tensor, Tensor]:
    mean, is_fitted = centres[:, OUTLIERS, None], torch.arange(centres.shape[1], device=centres.device) != OUTLIERS
    centroids, labels, distances = _points(centres - mean, weights, directions), [], []
    for chunk in positions.split(chunk_rows(weights.numel(), weights.device)):
        points = _points(kv.read(kv.keys, 0, chunk) - mean, weights, directions)
        labels.append(nearest(points, centroids, is_fitted))
        distances.append(points.sub_(centroids.take_along_dim(labels[-1][..., None], 1)).square_().sum(-1))
    return torch.cat(labels, dim=1), torch.cat(distances, dim=1)


def encode(keys: Tensor, centres: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales of `keys` (..., tokens, head dim), each less its centre, whose dtype the scales take.

    Byte j of a code has coordinate j, plus 7.5, in its low half, and coordinate j + d/2, less 0.5 and signed, in its
    high half.
    """
    residuals = (keys - centres).mul_(weights[..., None, :])
    code_scales = (residuals.abs().amax(-1) / CODE_LIMIT).to(centres.dtype)
    low, high = (residuals / code_scales[..., None]).nan_to_num_(0).floor_().clamp_(-8, 7).chunk(2, dim=-1)
    return (16 * high + low + 8).to(torch.int8), code_scales
