"""A dense decode step that reads its length on the device, so that a CUDA graph can replay it.

Bound by reading the keys and values. A program takes an equal stretch of one KV head's rows, for the whole group.
"""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from openattn_plugin.kernels.chaining import chained, wait_for_previous
from openattn_plugin.kernels.parts import (
    NO_LOGIT,
    accumulate,
    append_row,
    count_lanes,
    empty_part,
    load_queries,
    merge_parts,
    store_part,
)
from openattn_plugin.kernels.shapes import count_multiprocessors
from sparseattn_core.jit import with_fp_fusion

if TYPE_CHECKING:
    from openattn_plugin.ops.storage import Storage

_LAUNCH = {
    "ROWS": 64,
    "num_warps": 4,
    "num_stages": 2,
    "maxnreg": 128,
}  # So that four fit, and hide each other's waits.
_PROGRAMS_ON_A_MULTIPROCESSOR, _MOST_PARTS = 4, 128


@with_fp_fusion
@triton.jit(do_not_specialize=["parts"])
def _dense_kernel(
    q, new_keys, new_values, keys, values, length, is_real, outs, totals, peaks, scale, capacity, real_stride, parts,
    HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    wait_for_previous(CHAINED)
    part, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    keys, values = keys + head * capacity * SIZE, values + head * capacity * SIZE
    newest, queries = tl.load(length), load_queries(q, head, SIZE, GROUP, LANES)
    share = tl.cdiv(newest.to(tl.int32) + 1, parts * ROWS) * ROWS
    end = tl.minimum((part + 1) * share, newest.to(tl.int32) + 1)
    if part == newest // share:
        append_row(keys, values, new_keys, new_values, head, newest, SIZE)

    out, total, peak = empty_part(SIZE, LANES)
    is_real, first = is_real + head // HEADS * real_stride, part * share + tl.arange(0, ROWS)
    following = tl.load(is_real + first, first < end, other=0)  # Single bytes are not pipelined unless by hand.
    for start in range(part * share, end, ROWS):
        row, is_seen = start + tl.arange(0, ROWS), following != 0
        following = tl.load(is_real + row + ROWS, row + ROWS < end, other=0)
        places, is_row = row.to(tl.int64)[:, None] * SIZE + tl.arange(0, SIZE)[None, :], row[:, None] < end
        own_keys, own_values = tl.load(keys + places, is_row, other=0.0), tl.load(values + places, is_row, other=0.0)
        logits = tl.where(is_seen[:, None], tl.dot(own_keys, queries) * scale, NO_LOGIT)
        out, total, peak = accumulate(out, total, peak, logits, None, own_values)
    store_part(outs, totals, peaks, out, total, peak, head, part, parts, GROUP)


@with_fp_fusion
@triton.jit(do_not_specialize=["parts"])
def _merge_dense_kernel(
    outs, totals, peaks, result, length, parts, SIZE: tl.constexpr, PARTS: tl.constexpr, CHAINED: tl.constexpr
):
    wait_for_previous(CHAINED)
    query = tl.program_id(0).to(tl.int64)
    merge_parts(outs, totals, peaks, result, query, parts, tl.arange(0, PARTS) < parts, SIZE)
    if query == 0:
        tl.atomic_add(length, 1, sem="relaxed")


def dense_step_triton(q: Tensor, k: Tensor, v: Tensor, scale: float, storage: "Storage", is_real: Tensor) -> Tensor:
    """Append `k` and `v` on the device, and attend. `storage.length` stays as it is."""
    batch, heads, capacity, size = storage.keys.shape
    parts = min(max(_PROGRAMS_ON_A_MULTIPROCESSOR * count_multiprocessors(q) // (batch * heads), 1), _MOST_PARTS)
    group, result, chain = q.shape[1] // heads, torch.empty_like(q), chained()
    outs, totals, peaks = (q.new_empty(batch, q.shape[1], parts, n, dtype=torch.float32) for n in (size, 1, 1))
    _dense_kernel[parts, batch * heads](
        q, k, v, storage.keys, storage.values, storage.device_length, is_real, outs, totals, peaks,
        scale, capacity, is_real.stride(0), parts,
        HEADS=heads, GROUP=group, LANES=count_lanes(group), SIZE=size, CHAINED=chain["CHAINED"], **_LAUNCH,
    )  # fmt: skip
    _merge_dense_kernel[(batch * q.shape[1],)](
        outs, totals, peaks, result, storage.device_length, parts,
        SIZE=size, PARTS=max(triton.next_power_of_2(parts), 16), **chain,
    )  # fmt: skip
    return result
