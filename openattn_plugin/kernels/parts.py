"""A softmax in parts, and their merge.

A group's queries lie along the last axis of every tile, in lanes, since the tensor cores pad that axis the least.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.shapes import load_rows

NO_LOGIT = tl.constexpr(-1e30)  # Finite, so that nothing to attend to gives zeros.
_LEAST_LANES = 4


def count_lanes(group: int) -> int:
    return max(triton.next_power_of_2(group), _LEAST_LANES)


@triton.jit
def load_queries(q, head, SIZE: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr):
    lane = tl.arange(0, LANES)[None, :]
    return tl.load(q + (head * GROUP + lane) * SIZE + tl.arange(0, SIZE)[:, None], lane < GROUP, other=0.0)


@triton.jit
def append_row(keys, values, new_keys, new_values, head, row, SIZE: tl.constexpr):
    """To one head's `keys` and `values`. The program may read the row back."""
    coordinate = tl.arange(0, SIZE)
    tl.store(keys + row * SIZE + coordinate, tl.load(new_keys + head * SIZE + coordinate))
    tl.store(values + row * SIZE + coordinate, tl.load(new_values + head * SIZE + coordinate))
    tl.debug_barrier()


@triton.jit
def empty_part(SIZE: tl.constexpr, LANES: tl.constexpr):
    return tl.zeros([SIZE, LANES], tl.float32), tl.zeros([LANES], tl.float32), tl.full([LANES], NO_LOGIT, tl.float32)


@triton.jit
def accumulate(out, total, peak, logits, less, values):
    """Add `values` (rows, head size), weighed by exp(`logits`), less exp(`less`) unless that is None."""
    new_peak = tl.maximum(peak, tl.max(logits if less is None else tl.maximum(logits, less), 0))
    weights, decay = tl.where(logits > NO_LOGIT, tl.exp(logits - new_peak[None, :]), 0.0), tl.exp(peak - new_peak)
    if less is not None:
        weights -= tl.where(less > NO_LOGIT, tl.exp(less - new_peak[None, :]), 0.0)
    out = tl.dot(values.T, weights.to(values.dtype), out * decay[None, :])
    return out, total * decay + tl.sum(weights, 0), new_peak


@triton.jit
def accumulate_rows(out, total, peak, queries, keys, values, rows, less, scale):
    own_keys, own_values = load_rows(keys, rows, out.shape[0]), load_rows(values, rows, out.shape[0])
    logits = tl.where(rows[:, None] >= 0, tl.dot(own_keys, queries) * scale, NO_LOGIT)
    return accumulate(out, total, peak, logits, less, own_values)


@triton.jit
def store_part(outs, totals, peaks, out, total, peak, head, part, parts, GROUP: tl.constexpr):
    lane = tl.arange(0, out.shape[1])
    own = (head * GROUP + lane) * parts + part
    tl.store(outs + own[None, :] * out.shape[0] + tl.arange(0, out.shape[0])[:, None], out, lane[None, :] < GROUP)
    tl.store(totals + own, total, lane < GROUP)
    tl.store(peaks + own, peak, lane < GROUP)


@triton.jit
def merge_parts(outs, totals, peaks, result, query, parts, is_part, SIZE: tl.constexpr):
    own, coordinate = query * parts + tl.arange(0, is_part.shape[0]), tl.arange(0, SIZE)
    peak, total = tl.load(peaks + own, is_part, other=NO_LOGIT), tl.load(totals + own, is_part, other=0.0)
    out = tl.load(outs + own[:, None] * SIZE + coordinate[None, :], is_part[:, None], other=0.0)
    weights = tl.exp(peak - tl.max(peak, 0))
    whole = tl.sum(total * weights, 0)
    tl.store(result + query * SIZE + coordinate, tl.sum(out * weights[:, None], 0) / tl.where(whole == 0, 1.0, whole))
