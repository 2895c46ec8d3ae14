"""Steps 2 and 3: each query head's clusters, and each KV head's 8-bit codes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from openattn_plugin.kernels.constants import FLAT_CODE_LIMIT
from openattn_plugin.ops.clustering import fit_centroids
from openattn_plugin.ops.codebook import Codebook, Shapes, most_clusters
from openattn_plugin.ops.layout import Layout
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.state import wide
from openattn_plugin.ops.subspace import leading_eigenpairs
from sparseattn_core.backends import Backend


@dataclass
class FlatCodebook(Codebook):
    # For each query head. Centring moves no distance, and keeps the products small.
    projection: Tensor  # U·Λ^½: (batch, heads, head size, cluster rank)
    centre: Tensor  # (batch, heads, cluster rank)
    centroids: Tensor  # (batch, heads, clusters, cluster rank)
    # For each KV head. The offset adds the same to every row's score, so the scan ignores it.
    basis: Tensor  # (batch, KV heads, head size, code rank)
    code_offset: Tensor  # (batch, KV heads, code rank)
    code_step: Tensor  # (batch, KV heads, code rank)

    @staticmethod
    def shapes(keys: Tensor, heads: int, layouts: tuple[Layout, ...], settings: Settings) -> Shapes:
        batch, kv_heads, _, size = keys.shape
        cluster_rank, code_rank = min(settings.cluster_rank, size), min(settings.code_rank, size)
        return {
            "projection": (batch, heads, size, cluster_rank),
            "centre": (batch, heads, cluster_rank),
            "centroids": (batch, heads, most_clusters(layouts), cluster_rank),
            "basis": (batch, kv_heads, size, code_rank),
            "code_offset": (batch, kv_heads, code_rank),
            "code_step": (batch, kv_heads, code_rank),
        }

    def scales(self) -> Tensor:
        return self.code_step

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
        keys = wide(keys[:, rows])
        heads, cluster_rank, code_rank = len(moments), self.centre.shape[-1], self.basis.shape[-1]
        shared_moments = moments.unflatten(0, (len(keys), -1)).mean(1)
        values, vectors = leading_eigenpairs(torch.cat([moments, shared_moments]), max(cluster_rank, code_rank))

        self.projection[sequence] = (vectors * values.sqrt()[:, None])[:heads, :, :cluster_rank]
        self.centre[sequence] = self.points(sequence, keys.mean(1, keepdim=True))[:, 0]
        points = self.points(sequence, keys)
        self.centroids[sequence, :, :clusters] = fit_centroids(points, clusters, settings.lloyd_rounds, backend)

        self.basis[sequence] = vectors[heads:, :, :code_rank]
        lowest, highest = (self.basis[sequence].mT @ keys.mT).aminmax(dim=-1)
        self.code_offset[sequence] = (lowest + highest) / 2
        self.code_step[sequence] = ((highest - lowest) / (2 * FLAT_CODE_LIMIT)).clamp(min=1e-12)

    def points(self, sequence: int, keys: Tensor) -> Tensor:
        """Keys (KV heads, rows, head size) in each query head's geometry: (heads, rows, cluster rank)."""
        side_by_side = self.projection[sequence].unflatten(0, (len(keys), -1)).transpose(1, 2)
        projected = (keys @ side_by_side.flatten(2)).unflatten(2, side_by_side.shape[2:]).transpose(1, 2)
        return projected.flatten(0, 1) - self.centre[sequence, :, None]

    def codes(self, sequences: int | slice, keys: Tensor) -> Tensor:
        """int8 (..., KV heads, rows, code rank). A later key beyond the fitted range is clipped."""
        offset, step = self.code_offset[sequences].unsqueeze(-2), self.code_step[sequences].unsqueeze(-2)
        digits = ((keys @ self.basis[sequences] - offset) / step).round_()
        return digits.clamp_(-FLAT_CODE_LIMIT, FLAT_CODE_LIMIT).to(torch.int8)
