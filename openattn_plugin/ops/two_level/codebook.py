"""Clusters that a KV head's queries share, and the 4-bit codes of keys less their cluster's centre."""

from dataclasses import dataclass

import torch
from torch import Tensor

from openattn_plugin.ops.clustering import fit_centroids, nearest, sum_by_label
from openattn_plugin.ops.codebook import Codebook, Shapes, most_clusters
from openattn_plugin.ops.layout import Layout
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.state import wide
from sparseattn_core.backends import Backend

# A cluster's variance says nothing of one odd row in it, and odd rows are often those that queries look for. So a row
# beyond its cluster's reach goes to this one, whose variance is large enough that it is opened.
STRAYS = 0
CODE_LIMIT = 7.5  # A coordinate is one of the 16 values from -7.5 to 7.5, times its row's step.
_REACH = 2.0  # Times the mean squared distance of a cluster's rows.
_LEAST_WEIGHT = 0.01
_SAMPLE_ROWS = 16_384  # 64 for each of the most clusters.


@dataclass
class SharedCodebook(Codebook):
    weights: Tensor  # (batch, KV heads, head size): how large the queries are in each coordinate, relatively.
    centres: Tensor  # (batch, KV heads, clusters, head size). That of the strays is the mean key.
    reaches: Tensor  # (batch, KV heads, clusters): squared weighted distances.

    @staticmethod
    def shapes(keys: Tensor, heads: int, layouts: tuple[Layout, ...], settings: Settings) -> Shapes:
        batch, kv_heads, _, size = keys.shape
        clusters = batch, kv_heads, most_clusters(layouts)
        return {"weights": (batch, kv_heads, size), "centres": (*clusters, size), "reaches": clusters}

    def _scales(self) -> Tensor:
        return self.weights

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
        powers = moments.diagonal(dim1=-2, dim2=-1).unflatten(0, (len(keys), -1)).mean(1)
        weights = (powers / powers.amax(-1, keepdim=True)).sqrt().nan_to_num(1).clamp(min=_LEAST_WEIGHT)[:, None]
        if len(rows) > _SAMPLE_ROWS:  # Not by a stride, which a table's period could match.
            sample = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
            rows = rows[sample[:_SAMPLE_ROWS].sort().values.to(rows.device)]
        keys = wide(keys[:, rows])
        mean = keys.mean(1, keepdim=True)
        points = (keys - mean) * weights
        # The kernel is for the paper's 16 coordinates. At full rank, plain matrix products are as fast.
        centroids = fit_centroids(points, clusters - 1, settings.lloyd_rounds, "torch")
        labels = nearest(points, centroids)
        distances = (points - centroids.take_along_dim(labels[..., None], 1)).square().sum(-1, keepdim=True)
        sums, counts = sum_by_label(distances, labels, clusters - 1)
        self.weights[sequence] = weights[:, 0]
        self.centres[sequence, :, :clusters] = torch.cat([mean, mean + centroids / weights], dim=1)
        self.reaches[sequence, :, 1:clusters] = _REACH * sums[..., 0] / counts.clamp(min=1)


def encode(
    keys: Tensor, weights: Tensor, centres: Tensor, reaches: Tensor, clusters: Tensor | int
) -> tuple[Tensor, Tensor, Tensor]:
    """Labels, codes and steps of `keys` (heads, rows, head size), for heads that use their first `clusters`.

    `centres` are in the storage's dtype, as the steps will be. Byte j of a code has coordinate j, plus 7.5, in its low
    half, and coordinate j + d/2, less 0.5 and signed, in its high half.
    """
    dtype, centres, weights = centres.dtype, wide(centres), weights[:, None]
    cluster, mean = torch.arange(centres.shape[1], device=keys.device), centres[:, STRAYS, None]
    points = (keys - mean) * weights
    labels = nearest(points, (centres - mean) * weights, (cluster != STRAYS) & (cluster < clusters))
    gaps = (keys - centres.gather(1, labels[..., None].expand_as(keys))) * weights
    is_near = gaps.square().sum(-1) <= reaches.gather(1, labels)
    gaps = gaps.where(is_near[..., None], points)
    steps = (gaps.abs().amax(-1) / CODE_LIMIT).to(dtype)
    low, high = (gaps / steps[..., None]).nan_to_num_(0).floor_().clamp_(-8, 7).chunk(2, dim=-1)
    return labels.where(is_near, STRAYS), (16 * high + low + 8).to(torch.int8), steps
