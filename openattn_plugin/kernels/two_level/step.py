"""The launches of one decode step. No grid or argument depends on the length, so a CUDA graph can replay them."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from openattn_plugin.kernels.shapes import padded
from openattn_plugin.kernels.two_level.opening import open_kernel
from openattn_plugin.kernels.two_level.reading import merge_parts_kernel, read_kernel
from openattn_plugin.kernels.two_level.records import PLAN_SIZE
from openattn_plugin.ops.index import Rows
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.two_level.index import PagedIndex

_LEAST_LANES = 4
_OPEN = {"num_warps": 8, "num_stages": 2}
_READ = {"TILE": 128, "STAGES": 1, "SPAN": 2048, "ROWS": 32, "num_warps": 4}


class Choice(NamedTuple):
    """What a step read. Stratum s chose the items chosen[s::strata][:taken[s + 1]] along the opened pages."""

    listed: Tensor
    chosen: Tensor
    taken: Tensor


def step_triton(
    q: Tensor, scale: float, rows: Rows, index: PagedIndex, usage: Tensor, settings: Settings
) -> tuple[Tensor, Choice]:
    (storage, is_real, codebook), (batch, heads, clusters) = rows, index.counts.shape
    group, size, pool, parts = q.shape[1] // heads, q.shape[2], index.pages.shape[-1], index.most_strata + 1
    lanes = max(triton.next_power_of_2(group), _LEAST_LANES)
    sizes = storage.capacity, is_real.stride(0), clusters, pool, index.sinks.shape[1], index.most_chosen
    edges = storage.device_length, is_real, index.layouts, index.sinks

    def scratch(length: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return q.new_empty(batch, heads, length, dtype=dtype)

    logits, normalisers = scratch(3 * clusters * lanes), scratch(lanes)
    listed, plans = scratch(pool, torch.int32), scratch(PLAN_SIZE.value, torch.int32)
    open_kernel[(batch * heads,)](
        q, storage.keys, *edges, index.counts, index.summaries, index.pages,
        logits, normalisers, scratch(clusters), listed, plans,
        scale, float(settings.opening_sigmas), float(settings.most_opened), *sizes,
        HEADS=heads, GROUP=group, LANES=lanes, SIZE=size, CLUSTERS=padded(clusters), **_OPEN,
    )  # fmt: skip

    chosen, taken = scratch(index.most_chosen, torch.int32), scratch(parts, torch.int32)
    partial = scratch(group * parts * size), scratch(group * parts), scratch(group * parts), taken
    read_kernel[parts, batch * heads](
        q, storage.keys, storage.values, *edges, codebook.weights, index.counts, index.summaries,
        index.codes, index.steps, index.positions, logits, normalisers, listed, plans,
        scratch(index.steps.shape[-1], torch.int16), chosen, *partial, scale, *sizes,
        HEADS=heads, GROUP=group, LANES=lanes, SIZE=size, PROXIES=settings.proxies, **_READ,
    )  # fmt: skip

    result = torch.empty_like(q)
    merge_parts_kernel[(batch * heads * group,)](
        index.layouts, plans, *partial, result, usage, parts, HEADS=heads, GROUP=group, SIZE=size, PARTS=padded(parts)
    )
    return result, Choice(listed, chosen, taken)
