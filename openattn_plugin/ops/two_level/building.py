"""Putting the rows that a cache already holds into clusters and pages."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin.kernels.constants import FILL_BITS, PAGE_ROWS, STRAYS
from openattn_plugin.ops.gathering import gather_rows
from openattn_plugin.ops.index import Rows
from openattn_plugin.ops.layout import Layout
from openattn_plugin.ops.two_level.codebook import encode
from openattn_plugin.ops.two_level.pages import rank_in_page
from openattn_plugin.ops.two_level.stretches import Stretches, divide_members, start_centre
from sparseattn_core.backends import Backend
from sparseattn_core.devices import chunk_rows


def label_members(
    rows: Rows, layouts: tuple[Layout, ...], members: list[Tensor], backend: Backend
) -> tuple[Tensor, Tensor, list[int]]:
    """int16 labels in position order, the centres in the storage's dtype, and each sequence's clusters in use."""
    keys, codebook, used_clusters = rows.storage.keys, rows.codebook, []
    most_clusters = max(1, *(Stretches.of(layout).most_clusters for layout in layouts))
    centres = F.pad(codebook.centres.to(keys.dtype), (0, 0, 0, most_clusters - codebook.centres.shape[2]))
    labels = keys.new_full(keys.shape[:3], -1, dtype=torch.int16)
    for sequence, (layout, positions) in enumerate(zip(layouts, members, strict=True)):
        fitted, stretches = divide_members(positions, layout)
        if layout.clusters and len(fitted):
            labels[sequence, :, fitted] = codebook.label(
                sequence, keys[sequence], fitted, layout.clusters, backend
            ).short()
        else:
            labels[sequence, :, fitted] = STRAYS
        for cluster, (before, own) in enumerate(pairwise([fitted, *stretches]), layout.clusters):
            centres[sequence, :, cluster] = start_centre(keys[sequence], before, layout)
            labels[sequence, :, own] = cluster
        used_clusters.append(layout.clusters + len(stretches))
    return labels, centres, used_clusters


def place_members(order: Tensor, starts: Tensor, records: Tensor, first_pages: Tensor) -> Tensor:
    """The position in each slot, or -1, from the positions in their clusters' order and each cluster's start there."""
    owners, place = records >> FILL_BITS, torch.arange(PAGE_ROWS, dtype=torch.int32, device=order.device)
    page = torch.arange(records.shape[-1], device=order.device)
    first_ranks = (starts - first_pages * PAGE_ROWS).gather(-1, owners) + page * PAGE_ROWS
    landing = rank_in_page(place, owners.int()[..., None])
    positions = order.gather(-1, (first_ranks[..., None] + landing).flatten(2).clamp_(max=order.shape[-1] - 1))
    return positions.where((landing < records[..., None] % 2**FILL_BITS).flatten(2), -1)


def encode_pages(
    rows: Rows, positions: Tensor, records: Tensor, centres: Tensor, backend: Backend
) -> tuple[Tensor, Tensor]:
    """The code and the step in each slot."""
    keys, weights = rows.storage.keys, rows.codebook.weights
    if backend == "triton":
        from openattn_plugin.kernels.two_level.building import encode_pages_triton

        return encode_pages_triton(keys, positions, records, centres, weights)
    pages, chunks = chunk_rows(PAGE_ROWS * weights.numel(), keys.device), []
    for own, own_records in zip(positions.split(pages * PAGE_ROWS, -1), records.split(pages, -1), strict=True):
        origins = centres.take_along_dim((own_records >> FILL_BITS)[..., None], 2).repeat_interleave(PAGE_ROWS, dim=2)
        chunks.append(encode(gather_rows(keys, own), origins, weights))
    codes, steps = (torch.cat(parts, dim=2) for parts in zip(*chunks, strict=True))
    return codes, steps
