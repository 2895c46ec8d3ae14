"""The launches of one decode step. No grid or argument depends on the length, so a CUDA graph can replay them."""

from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
from torch import Tensor

from openattn_plugin.kernels.chaining import chained
from openattn_plugin.kernels.parts import count_lanes
from openattn_plugin.kernels.shapes import count_multiprocessors, padded
from openattn_plugin.kernels.two_level.join import joined_tensors
from openattn_plugin.kernels.two_level.merging import merge_parts_kernel
from openattn_plugin.kernels.two_level.opening import open_kernel
from openattn_plugin.kernels.two_level.reading import read_kernel
from openattn_plugin.kernels.two_level.records import PLAN_SIZE, TERMS
from openattn_plugin.kernels.two_level.scan import scan_pages_kernel
from openattn_plugin.kernels.two_level.summaries import CLUSTER_TILE, summaries_kernel

if TYPE_CHECKING:
    from openattn_plugin.ops.index import Rows
    from openattn_plugin.ops.settings import Settings
    from openattn_plugin.ops.two_level.index import PagedIndex

# The fastest on an H200 at Llama-3.1-8B's shape. Each fits the shared memory of every card since Ampere.
_SUMMARIES = {"num_warps": 4, "maxnreg": 96}
_SCAN, _SCANS_ON_A_MULTIPROCESSOR = {"PAGES": 2, "STAGES": 3, "num_warps": 2}, 8
_FEW_HEADS = 16  # Up to here latency is the limit, and beyond it throughput.
_READ = {"SPAN": 1024, "LONG_SPAN": 4096, "ROWS": 32, "num_warps": 4}


class Choice(NamedTuple):
    """What a step read. Stratum s chose the items chosen[s::strata][:taken[s]] along the opened pages."""

    listed: Tensor
    chosen: Tensor
    taken: Tensor


def step_triton(
    q: Tensor,
    scale: float,
    rows: "Rows",
    index: "PagedIndex",
    usage: Tensor,
    settings: "Settings",
    new_row: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Choice]:
    """Given a new key and value, it appends them first, and leaves the index ready for the step after."""
    (storage, is_real, codebook), (batch, heads, clusters) = rows, index.counts.shape
    group, size, pool, chain = q.shape[1] // heads, q.shape[2], index.pool, chained()
    lanes, tiles = count_lanes(group), triton.cdiv(clusters, CLUSTER_TILE.value)
    programs, parts, shape = batch * heads, 1 + tiles + index.most_strata, {"HEADS": heads, "GROUP": group}

    def scratch(length: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return q.new_empty(batch, heads, length, dtype=dtype)

    logits, terms = scratch(3 * clusters * lanes), scratch(TERMS.value * lanes)
    digits, plans = scratch(lanes * size, torch.int8), scratch(PLAN_SIZE.value, torch.int32)
    outs, totals, peaks = scratch(group * parts * size), scratch(group * parts), scratch(group * parts)
    summaries_kernel[2 + tiles, programs](
        q, *new_row or (None, None), storage.keys, storage.values, storage.device_length, is_real, index.layouts,
        index.sinks, codebook.weights, index.counts, index.used_clusters, index.summaries,
        logits, digits, terms, plans, outs, totals, peaks,
        scale, storage.capacity, is_real.stride(0), clusters, index.sinks.shape[1], parts,
        **shape, LANES=lanes, SIZE=size, CHAINED=chain["CHAINED"], **_SUMMARIES,
    )  # fmt: skip
    listed, are_few = scratch(pool, torch.int32), programs <= _FEW_HEADS
    ranked = 8 if are_few else 16
    open_kernel[triton.cdiv(clusters, ranked), programs](
        index.layouts, index.counts, index.used_clusters, index.first_pages, logits, totals, peaks, terms, listed,
        plans, storage.device_length if new_row else None,
        float(settings.opening_sigmas), float(settings.most_opened), clusters, pool, parts, index.most_chosen,
        **shape, LANES=lanes, CLUSTERS=padded(clusters), OWN=ranked, **chain,
    )  # fmt: skip

    scores = scratch(index.steps.shape[-1], torch.int16)
    at_once = _SCANS_ON_A_MULTIPROCESSOR * count_multiprocessors(q)
    grid = (min(triton.cdiv(2 * at_once, programs), pool // 4), programs) if are_few else (max(at_once, 2 * programs),)
    scan_pages_kernel[grid](
        index.layouts, index.codes, index.steps, logits, digits, terms, listed, plans, scores, programs, clusters, pool,
        HEADS=heads, ALL_HEADS=None if are_few else padded(programs), LANES=lanes, SIZE=size, **chain, **_SCAN,
    )  # fmt: skip
    chosen, taken = scratch(index.most_chosen, torch.int32), scratch(index.most_strata, torch.int32)
    read_kernel[index.most_strata, programs](
        q, storage.keys, storage.values, index.layouts, index.positions, logits, listed, plans, scores, chosen, taken,
        outs, totals, peaks, scale, storage.capacity, clusters, pool, parts, index.most_chosen,
        **shape, LANES=lanes, SIZE=size, PROXIES=settings.proxies, **chain, **_READ,
    )  # fmt: skip

    result = torch.empty_like(q)
    merge_parts_kernel[group + bool(new_row), programs](
        joined_tensors(rows, index), index.layouts, plans, outs, totals, peaks, taken, result, usage,
        storage.capacity, is_real.stride(0), clusters, pool, parts, index.most_strata,
        **shape, SIZE=size, PARTS=padded(parts), PROXIES=settings.proxies, **chain,
    )  # fmt: skip
    return result, Choice(listed, chosen, taken)
