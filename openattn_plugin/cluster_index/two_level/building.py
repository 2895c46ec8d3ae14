"""Putting the tokens that a cache already holds into clusters and pages."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.two_level.codebook import TwoLevelCodebook, encode
from openattn_plugin.cluster_index.two_level.pages import rank_in_page
from openattn_plugin.cluster_index.two_level.proxies import fit_covariance
from openattn_plugin.cluster_index.two_level.segments import Segments, divide_members
from openattn_plugin.kernels.constants import FILL_BITS, OUTLIERS, PAGE_SIZE
from openattn_plugin.kernels.kv_view import KVView
from sparseattn_core.backends import Backend
from sparseattn_core.devices import chunk_rows
from sparseattn_core.precision import at_least_float32


def label_members(
    codebook: TwoLevelCodebook, kv: KVView, batch: DecodeBatch, members: list[Tensor]
) -> tuple[Tensor, Tensor, list[int]]:
    """int16 labels in position order, the centres in the keys' dtype, and each sequence's clusters in use."""
    max_clusters, used_clusters = max(1, *(Segments.of(layout).max_clusters for layout in batch.layouts)), []
    centres = F.pad(codebook.centres.to(kv.keys.dtype), (0, 0, 0, max_clusters - codebook.centres.shape[2]))
    labels = kv.keys.new_full(kv.shape[:3], -1, dtype=torch.int16)
    for slot, (layout, positions) in enumerate(zip(batch.layouts, members, strict=True)):
        fitted, segments = divide_members(positions, layout)
        if layout.num_clusters and len(fitted):
            labels[slot, :, fitted] = codebook.label(slot, kv, fitted, layout.num_clusters, batch.backend).short()
        else:
            labels[slot, :, fitted] = OUTLIERS
        for cluster, (before, segment) in enumerate(pairwise([fitted, *segments]), layout.num_clusters):
            last = before[-Segments.of(layout).segment_len :]
            centres[slot, :, cluster] = at_least_float32(kv.read(kv.keys, slot, last)).sum(1) / max(len(last), 1)
            labels[slot, :, segment] = cluster
        used_clusters.append(layout.num_clusters + len(segments))
    return labels, centres, used_clusters


def fit_covariances(
    kv: KVView, batch: DecodeBatch, members: list[Tensor], labels: Tensor, summaries: Tensor
) -> tuple[Tensor, Tensor]:
    """Each head's covariance, and its scale. A sequence that is read whole has zeros."""
    covariances = []
    for slot, (layout, positions) in enumerate(zip(batch.layouts, members, strict=True)):
        fitted = divide_members(positions, layout)[0][: None if layout.num_clusters else 0]
        covariances.append(fit_covariance(kv, slot, fitted, labels[slot], summaries[slot]))
    scales = (stacked := torch.stack(covariances)).abs().amax((2, 3), keepdim=True).clamp(min=1e-30)
    return (stacked / scales).to(summaries.dtype), scales


def place_members(order: Tensor, starts: Tensor, records: Tensor, first_pages: Tensor) -> Tensor:
    """The position in each cell, or -1, from the positions in their clusters' order and each cluster's start there."""
    clusters, place = records >> FILL_BITS, torch.arange(PAGE_SIZE, dtype=torch.int32, device=order.device)
    page = torch.arange(records.shape[-1], device=order.device)
    first_ranks = (starts - first_pages * PAGE_SIZE).gather(-1, clusters) + page * PAGE_SIZE
    ranks = rank_in_page(place, clusters.int()[..., None])
    positions = order.gather(-1, (first_ranks[..., None] + ranks).flatten(2).clamp_(max=order.shape[-1] - 1))
    return positions.where((ranks < records[..., None] % 2**FILL_BITS).flatten(2), -1)


def encode_pages(
    kv: KVView, positions: Tensor, records: Tensor, centres: Tensor, weights: Tensor, backend: Backend
) -> tuple[Tensor, Tensor]:
    """The code and the scale in each cell."""
    if backend == "triton":
        from openattn_plugin.kernels.two_level.building import encode_pages_triton

        return encode_pages_triton(kv, positions, records, centres, weights)
    pages, chunks = chunk_rows(PAGE_SIZE * weights.numel(), weights.device), []
    for cells, chunk in zip(positions.split(pages * PAGE_SIZE, -1), records.split(pages, -1), strict=True):
        origins = centres.take_along_dim((chunk >> FILL_BITS)[..., None], 2).repeat_interleave(PAGE_SIZE, dim=2)
        chunks.append(encode(at_least_float32(kv.gather(kv.keys, cells)), origins, weights))
    codes, code_scales = (torch.cat(pieces, dim=2) for pieces in zip(*chunks, strict=True))
    return codes, code_scales
