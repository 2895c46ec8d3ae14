"""The launches of one decode step. No grid or argument depends on the length, so a CUDA graph can replay them."""

from typing import TYPE_CHECKING

import torch
import triton
from torch import Tensor

from openattn_plugin.kernels.flat.attention import logits_kernel, merge_kernel, softmax_kernel, values_kernel
from openattn_plugin.kernels.flat.best_rows import best_rows_kernel
from openattn_plugin.kernels.flat.fixed_rows import fixed_rows_kernel
from openattn_plugin.kernels.flat.gate import CLUSTERS_EACH, gate_kernel
from openattn_plugin.kernels.flat.quotas import quotas_kernel
from openattn_plugin.kernels.flat.scan import scan
from openattn_plugin.kernels.flat.shapes import TOP_SLOTS
from openattn_plugin.kernels.shapes import padded

if TYPE_CHECKING:
    from openattn_plugin.ops.flat.codebook import FlatCodebook
    from openattn_plugin.ops.flat.index import FlatIndex
    from openattn_plugin.ops.storage import Storage

# The fastest on an H200 at Llama-3.1-8B's shape, where a head opens some 25 clusters of some 700 rows.
_BEST_ROWS_PROGRAMS = 32
_BEST_ROWS = {"TILE": 1024, "num_warps": 4, "num_stages": 1}
_GATHER = {"TILE": 64, "num_warps": 2}


def step_triton(
    q: Tensor,
    scale: float,
    storage: "Storage",
    is_real: Tensor,
    codebook: "FlatCodebook",
    index: "FlatIndex",
    usage: Tensor,
    proxies: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the rows read (batch, heads, slots) with -1 in gaps, and the slots in use (batch, heads)."""
    (batch, heads, clusters), (_, kv_heads, capacity, size) = index.counts.shape, storage.keys.shape
    programs, group, most_sinks = batch * heads, heads // kv_heads, index.sinks.shape[1]
    edge_slots = max(triton.next_power_of_2(most_sinks + index.most_recent), 32)
    fixed_slots = edge_slots + TOP_SLOTS.value
    width = triton.cdiv(fixed_slots + index.most_chosen, 16) * 16

    def scratch(length: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return q.new_empty(batch, heads, length, dtype=dtype)

    scores, tile_bests = scan(q, storage, codebook, index)

    left, logit_sums, log_errors = scratch(clusters), scratch(clusters, torch.float32), scratch(clusters, torch.float32)
    gate_kernel[triton.cdiv(clusters, CLUSTERS_EACH.value), programs](
        q, index.counts, index.sums, left, logit_sums, log_errors, scale, clusters, SIZE=size
    )

    rows, owners, fixed_counts = scratch(width), scratch(width), scratch(1)
    fixed_rows_kernel[(programs,)](
        q, storage.keys, storage.device_length, is_real, index.layouts, index.sinks, index.labels, index.counts,
        index.sums, scores, tile_bests, left, logit_sums, log_errors, rows, owners, fixed_counts,
        scale, capacity, is_real.stride(0), clusters, most_sinks, width,
        HEADS=heads, GROUP=group, SIZE=size, EDGE_SLOTS=edge_slots, TILES=max(padded(tile_bests.shape[-1]), 512),
        num_warps=8,
    )  # fmt: skip

    quotas, quota_ends, opened, opened_counts, used_slots = map(scratch, (clusters, clusters, clusters, 1, 1))
    quotas_kernel[(programs,)](
        storage.device_length, index.layouts, index.counts, left, log_errors, fixed_counts,
        quotas, quota_ends, opened, opened_counts, used_slots, usage, clusters, index.most_chosen,
        HEADS=heads, CLUSTERS=padded(clusters), FIXED_SLOTS=fixed_slots, num_warps=1,
    )  # fmt: skip

    slots = index.members.shape[-1]
    best_rows_kernel[min(clusters, _BEST_ROWS_PROGRAMS), programs](
        scores, index.members, index.starts, index.counts, quotas, quota_ends, opened, opened_counts,
        scratch(slots, torch.int16), rows, owners, capacity, clusters, slots, width,
        FIXED_SLOTS=fixed_slots, **_BEST_ROWS,
    )  # fmt: skip

    weights, sum_weights, totals = (scratch(length, torch.float32) for length in (width, clusters, 1))
    row_parts = triton.cdiv(width, _GATHER["TILE"])
    logits_kernel[row_parts, programs](
        q, storage.keys, rows, used_slots, weights, scale, capacity, width, GROUP=group, SIZE=size, **_GATHER
    )
    softmax_kernel[(programs,)](
        weights, owners, used_slots, left, logit_sums, quotas, quota_ends, scratch(width, torch.float64),
        sum_weights, totals, clusters, width,
        CLUSTERS=padded(clusters), FIXED_SLOTS=fixed_slots, PROXIES=proxies, num_warps=8,
    )  # fmt: skip
    count = row_parts + proxies * triton.cdiv(clusters, _GATHER["TILE"] // 2)
    parts, result = scratch(count * size, torch.float32), torch.empty_like(q)
    values_kernel[count, programs](
        storage.values, index.sums, rows, used_slots, weights, sum_weights, parts, capacity, clusters, width,
        GROUP=group, SIZE=size, **_GATHER,
    )  # fmt: skip
    merge_kernel[(programs,)](parts, totals, result, count, SIZE=size)
    return result, rows, used_slots[..., 0]
