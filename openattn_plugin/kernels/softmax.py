"""An online softmax that programs compute in partial results, and the merge of those, as in Flash-Decoding.

A partial result is an unnormalised output, its softmax denominator and its running max. A group's queries lie along
the last axis of every tile, in lanes, since the tensor cores pad that axis the least.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from openattn_plugin.kernels.addressing import load_tokens

NO_LOGIT = tl.constexpr(-1e30)  # Finite, so that nothing to attend to gives zeros.
_LEAST_LANES = 4


def count_lanes(group: int) -> int:
    return max(triton.next_power_of_2(group), _LEAST_LANES)


def new_partials(q: Tensor, count: int) -> tuple[Tensor, ...]:
    """Room for `count` outputs, denominators and maxima of each of the queries (batch, heads, head dim)."""
    return tuple(q.new_empty(*q.shape[:2], count, width, dtype=torch.float32) for width in (q.shape[2], 1, 1))


@triton.jit
def load_queries(q, head, HEAD_DIM: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr):
    lane = tl.arange(0, LANES)[None, :]
    return tl.load(q + (head * GROUP + lane) * HEAD_DIM + tl.arange(0, HEAD_DIM)[:, None], lane < GROUP, other=0.0)


@triton.jit
def empty_partial(HEAD_DIM: tl.constexpr, LANES: tl.constexpr):
    out = tl.zeros([HEAD_DIM, LANES], tl.float32)
    return out, tl.zeros([LANES], tl.float32), tl.full([LANES], NO_LOGIT, tl.float32)


@triton.jit
def accumulate(partial, logits, proxy_logits, values):
    """Add `values` (tokens, head dim), weighed by exp(`logits`), less exp(`proxy_logits`) unless that is None."""
    out, denominator, running_max = partial
    new_max = tl.maximum(running_max, tl.max(logits if proxy_logits is None else tl.maximum(logits, proxy_logits), 0))
    weights, decay = tl.where(logits > NO_LOGIT, tl.exp(logits - new_max[None, :]), 0.0), tl.exp(running_max - new_max)
    if proxy_logits is not None:
        weights -= tl.where(proxy_logits > NO_LOGIT, tl.exp(proxy_logits - new_max[None, :]), 0.0)
    out = tl.dot(values.T, weights.to(values.dtype), out * decay[None, :])
    return out, denominator * decay + tl.sum(weights, 0), new_max


@triton.jit
def accumulate_tokens(partial, queries, kv, slot, kv_head, positions, proxy_logits, scale):
    """Add the tokens at `positions`, of which -1 is none."""
    keys, values = load_tokens(kv, slot, kv_head, positions, positions >= 0, queries.shape[0])
    logits = tl.where(positions[:, None] >= 0, tl.dot(keys, queries) * scale, NO_LOGIT)
    return accumulate(partial, logits, proxy_logits, values)


@triton.jit
def store_partial(partials, partial, head, number, num_partials, GROUP: tl.constexpr):
    outs, denominators, maxima = partials
    out, denominator, running_max = partial
    lane = tl.arange(0, out.shape[1])
    place = (head * GROUP + lane) * num_partials + number
    tl.store(outs + place[None, :] * out.shape[0] + tl.arange(0, out.shape[0])[:, None], out, lane[None, :] < GROUP)
    tl.store(denominators + place, denominator, lane < GROUP)
    tl.store(maxima + place, running_max, lane < GROUP)


@triton.jit
def merge_partials(partials, result, query, num_partials, is_used, HEAD_DIM: tl.constexpr):
    outs, denominators, maxima = partials
    place, coordinate = query * num_partials + tl.arange(0, is_used.shape[0]), tl.arange(0, HEAD_DIM)
    running_max = tl.load(maxima + place, is_used, other=NO_LOGIT)
    denominator = tl.load(denominators + place, is_used, other=0.0)
    out = tl.load(outs + place[:, None] * HEAD_DIM + coordinate[None, :], is_used[:, None], other=0.0)
    weights = tl.exp(running_max - tl.max(running_max, 0))
    whole = tl.sum(denominator * weights, 0)
    merged = tl.sum(out * weights[:, None], 0) / tl.where(whole == 0, 1.0, whole)
    tl.store(result + query * HEAD_DIM + coordinate, merged)
