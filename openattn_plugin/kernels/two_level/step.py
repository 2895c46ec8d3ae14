"""The launches of one decode step. No grid or argument depends on the length, so a CUDA graph can replay them."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from openattn_plugin.kernels.shapes import padded
from openattn_plugin.kernels.two_level.opening import open_kernel
from openattn_plugin.kernels.two_level.parts import merge_parts_kernel
from openattn_plugin.kernels.two_level.reading import read_kernel
from openattn_plugin.kernels.two_level.records import PLAN_SIZE, TERMS
from openattn_plugin.kernels.two_level.scan import scan_pages_kernel
from openattn_plugin.kernels.two_level.summaries import CLUSTER_TILE, summaries_kernel
from openattn_plugin.ops.index import Rows
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.two_level.index import PagedIndex

_LEAST_LANES = 4
_SUMMARIES = {"num_warps": 4}
_OPEN = {"THREADS": 256, "num_warps": 8}
_SCAN, _SCAN_PROGRAMS = {"PAGES": 4, "STAGES": 3, "num_warps": 4}, 4096
_READ = {"SPAN": 1024, "LONG_SPAN": 4096, "ROWS": 32, "THREADS": 128, "num_warps": 4}


class Choice(NamedTuple):
    """What a step read. Stratum s chose the items chosen[s::strata][:taken[s]] along the opened pages."""

    listed: Tensor
    chosen: Tensor
    taken: Tensor


def step_triton(
    q: Tensor, scale: float, rows: Rows, index: PagedIndex, usage: Tensor, settings: Settings
) -> tuple[Tensor, Choice]:
    (storage, is_real, codebook), (batch, heads, clusters) = rows, index.counts.shape
    group, size, pool = q.shape[1] // heads, q.shape[2], index.pages.shape[-1]
    lanes, tiles = max(triton.next_power_of_2(group), _LEAST_LANES), triton.cdiv(clusters, CLUSTER_TILE.value)
    programs, parts, shape = batch * heads, 1 + tiles + index.most_strata, {"HEADS": heads, "GROUP": group}

    def scratch(length: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return q.new_empty(batch, heads, length, dtype=dtype)

    logits, digits, terms = (
        scratch(3 * clusters * lanes),
        scratch(lanes * size, torch.int8),
        scratch(TERMS.value * lanes),
    )
    plans, listed = scratch(PLAN_SIZE.value, torch.int32), scratch(pool, torch.int32)
    outs, totals, peaks = scratch(group * parts * size), scratch(group * parts), scratch(group * parts)
    summaries_kernel[1 + tiles, programs](
        q, storage.keys, storage.values, storage.device_length, is_real, index.layouts, index.sinks, codebook.weights,
        index.counts, index.used_clusters, index.summaries, logits, digits, terms, plans, outs, totals, peaks,
        scale, storage.capacity, is_real.stride(0), clusters, index.sinks.shape[1], parts,
        **shape, LANES=lanes, SIZE=size, **_SUMMARIES,
    )  # fmt: skip
    open_kernel[(programs,)](
        index.layouts, index.counts, index.used_clusters, index.pages, logits, totals, peaks, terms, listed, plans,
        float(settings.opening_sigmas), float(settings.most_opened), clusters, pool, parts, index.most_chosen,
        **shape, LANES=lanes, CLUSTERS=padded(clusters), **_OPEN,
    )  # fmt: skip

    scores = scratch(index.steps.shape[-1], torch.int16)
    scan_pages_kernel[min(triton.cdiv(_SCAN_PROGRAMS, programs), triton.cdiv(pool, 2 * _SCAN["PAGES"])), programs](
        index.codes, index.steps, logits, digits, terms, listed, plans, scores, clusters, pool,
        LANES=lanes, SIZE=size, **_SCAN,
    )  # fmt: skip
    chosen, taken = scratch(index.most_chosen, torch.int32), scratch(index.most_strata, torch.int32)
    read_kernel[index.most_strata, programs](
        q, storage.keys, storage.values, index.layouts, index.positions, logits, listed, plans, scores, chosen, taken,
        outs, totals, peaks, scale, storage.capacity, clusters, pool, parts, index.most_chosen,
        **shape, LANES=lanes, SIZE=size, PROXIES=settings.proxies, **_READ,
    )  # fmt: skip

    result = torch.empty_like(q)
    merge_parts_kernel[(programs * group,)](
        index.layouts, index.used_clusters, plans, outs, totals, peaks, taken, result, usage, parts, index.most_strata,
        **shape, SIZE=size, PARTS=padded(parts), PROXIES=settings.proxies,
    )  # fmt: skip
    return result, Choice(listed, chosen, taken)
