"""Each query head's clusters, and each KV head's 8-bit codes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.codebook import Codebook, Shapes, max_clusters
from openattn_plugin.cluster_index.kmeans import fit_centroids
from openattn_plugin.cluster_index.layout import Layout
from openattn_plugin.cluster_index.subspace import leading_eigenpairs
from openattn_plugin.kernels.constants import FLAT_CODE_LIMIT
from openattn_plugin.kernels.kv_view import KVView
from openattn_plugin.settings import Settings
from sparseattn_core.precision import at_least_float32


@dataclass
class FlatCodebook(Codebook):
    # For each query head. Centring moves no distance, and keeps the products small.
    projection: Tensor  # U·Λ^½: (slots, heads, head dim, cluster rank)
    centre: Tensor  # (slots, heads, cluster rank)
    centroids: Tensor  # (slots, heads, clusters, cluster rank)
    # For each KV head. The offset adds the same to every token's score, so the scan ignores it.
    basis: Tensor  # (slots, KV heads, head dim, code rank)
    code_offset: Tensor  # (slots, KV heads, code rank)
    code_step: Tensor  # (slots, KV heads, code rank): the quantisation scale.

    @staticmethod
    def shapes(kv_shape: tuple[int, ...], num_heads: int, layouts: tuple[Layout, ...], settings: Settings) -> Shapes:
        batch_size, num_kv_heads, _, head_dim = kv_shape
        cluster_rank, code_rank = min(settings.cluster_rank, head_dim), min(settings.code_rank, head_dim)
        return {
            "projection": (batch_size, num_heads, head_dim, cluster_rank),
            "centre": (batch_size, num_heads, cluster_rank),
            "centroids": (batch_size, num_heads, max_clusters(layouts), cluster_rank),
            "basis": (batch_size, num_kv_heads, head_dim, code_rank),
            "code_offset": (batch_size, num_kv_heads, code_rank),
            "code_step": (batch_size, num_kv_heads, code_rank),
        }

    def divisors(self) -> Tensor:
        return self.code_step

    def _fit_slot(self, slot: int, kv: KVView, positions: Tensor, moments: Tensor, batch: DecodeBatch) -> None:
        keys, num_clusters = at_least_float32(kv.read(kv.keys, slot, positions)), batch.layouts[slot].num_clusters
        num_heads, cluster_rank, code_rank = len(moments), self.centre.shape[-1], self.basis.shape[-1]
        shared_moments = moments.unflatten(0, (len(keys), -1)).mean(1)
        values, vectors = leading_eigenpairs(torch.cat([moments, shared_moments]), max(cluster_rank, code_rank))

        self.projection[slot] = (vectors * values.sqrt()[:, None])[:num_heads, :, :cluster_rank]
        self.centre[slot] = self.points(slot, keys.mean(1, keepdim=True))[:, 0]
        points = self.points(slot, keys)
        self.centroids[slot, :, :num_clusters] = fit_centroids(
            points, num_clusters, batch.settings.lloyd_rounds, batch.backend
        )

        self.basis[slot] = vectors[num_heads:, :, :code_rank]
        lowest, highest = (self.basis[slot].mT @ keys.mT).aminmax(dim=-1)
        self.code_offset[slot] = (lowest + highest) / 2
        self.code_step[slot] = ((highest - lowest) / (2 * FLAT_CODE_LIMIT)).clamp(min=1e-12)

    def points(self, slot: int, keys: Tensor) -> Tensor:
        """Keys (KV heads, tokens, head dim) in each query head's geometry: (heads, tokens, cluster rank)."""
        side_by_side = self.projection[slot].unflatten(0, (len(keys), -1)).transpose(1, 2)
        projected = (keys @ side_by_side.flatten(2)).unflatten(2, side_by_side.shape[2:]).transpose(1, 2)
        return projected.flatten(0, 1) - self.centre[slot, :, None]

    def codes(self, slots: int | slice, keys: Tensor) -> Tensor:
        """int8 (..., KV heads, tokens, code rank). A later key beyond the fitted range is clipped."""
        offset, scale = self.code_offset[slots].unsqueeze(-2), self.code_step[slots].unsqueeze(-2)
        quantised = ((keys @ self.basis[slots] - offset) / scale).round_()
        return quantised.clamp_(-FLAT_CODE_LIMIT, FLAT_CODE_LIMIT).to(torch.int8)
