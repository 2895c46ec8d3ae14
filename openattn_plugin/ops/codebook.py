"""Steps 2 and 3: the fitted part of the index. With the keys and values, it determines all the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from openattn_plugin.ops.clustering import fit_centroids
from openattn_plugin.ops.layout import READ_ALL, Layout
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.state import PerSequence, lasting, wide
from openattn_plugin.ops.subspace import leading_eigenpairs
from sparseattn_core.backends import Backend

CODE_LIMIT = 127


@dataclass
class Codebook(PerSequence):
    # For each query head. Centring moves no distance, and keeps the products small.
    projection: Tensor  # U·Λ^½: (batch, heads, head size, cluster rank)
    centre: Tensor  # (batch, heads, cluster rank)
    centroids: Tensor  # (batch, heads, clusters, cluster rank). A sequence uses as many as its layout has.
    # For each KV head. The offset adds the same to every row's score, so the scan ignores it.
    basis: Tensor  # (batch, KV heads, head size, code rank)
    code_offset: Tensor  # (batch, KV heads, code rank)
    code_step: Tensor  # (batch, KV heads, code rank)

    @staticmethod
    def shapes(keys: Tensor, heads: int, layouts: tuple[Layout, ...], settings: Settings) -> dict[str, tuple[int, ...]]:
        batch, kv_heads, _, size = keys.shape
        cluster_rank, code_rank = min(settings.cluster_rank, size), min(settings.code_rank, size)
        return {
            "projection": (batch, heads, size, cluster_rank),
            "centre": (batch, heads, cluster_rank),
            "centroids": (batch, heads, max(1, *(layout.clusters for layout in layouts)), cluster_rank),
            "basis": (batch, kv_heads, size, code_rank),
            "code_offset": (batch, kv_heads, code_rank),
            "code_step": (batch, kv_heads, code_rank),
        }

    @classmethod
    def fit(
        cls,
        keys: Tensor,
        is_real: Tensor,
        heads: int,
        geometry: Callable[[int, int], Tensor],
        layouts: tuple[Layout, ...],
        settings: Settings,
        backend: Backend,
    ) -> Self:
        """Each sequence is fitted as if it were alone. `geometry(sequence, rows)` gives its M."""
        with lasting(keys.device):
            shapes = cls.shapes(keys, heads, layouts, settings)
            codebook = cls(**{name: wide(keys.new_zeros(shape)) for name, shape in shapes.items()})
            codebook.code_step += 1
            for sequence, layout in enumerate(layouts):
                if layout != READ_ALL:
                    rows = is_real[sequence].nonzero()[layout.sink : layout.fitted_rows - layout.recent, 0]
                    own_keys, moments = wide(keys[sequence, :, rows]), geometry(sequence, layout.fitted_rows)
                    codebook._fit_sequence(sequence, own_keys, moments, layout.clusters, settings, backend)
            return codebook

    def _fit_sequence(
        self, sequence: int, keys: Tensor, moments: Tensor, clusters: int, settings: Settings, backend: Backend
    ) -> None:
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
        self.code_step[sequence] = ((highest - lowest) / (2 * CODE_LIMIT)).clamp(min=1e-12)

    def points(self, sequence: int, keys: Tensor) -> Tensor:
        """Keys (KV heads, rows, head size) in each query head's geometry: (heads, rows, cluster rank)."""
        side_by_side = self.projection[sequence].unflatten(0, (len(keys), -1)).transpose(1, 2)
        projected = (keys @ side_by_side.flatten(2)).unflatten(2, side_by_side.shape[2:]).transpose(1, 2)
        return projected.flatten(0, 1) - self.centre[sequence, :, None]

    def codes(self, sequences: int | slice, keys: Tensor) -> Tensor:
        """int8 (..., KV heads, rows, code rank). A later key beyond the fitted range is clipped."""
        offset, step = self.code_offset[sequences].unsqueeze(-2), self.code_step[sequences].unsqueeze(-2)
        return ((keys @ self.basis[sequences] - offset) / step).round_().clamp_(-CODE_LIMIT, CODE_LIMIT).to(torch.int8)
