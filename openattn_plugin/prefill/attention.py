"""One layer's attention over new prompt tokens. Each sequence is read without its padding, as if it were alone."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.bias import CausalBias, CausalVariant

from openattn_plugin.prefill.selection import keep_blocks, score_blocks
from sparseattn_core.backends import Backend
from sparseattn_core.block_sparse.blocks import count_blocks
from sparseattn_core.block_sparse.causal import BLOCK_SIZE, attend_causally
from sparseattn_core.jit import rehearse

_MOST_PAIRS = 2**24  # Of blocks at a time, each of which takes about 100 bytes.


class Span(NamedTuple):
    """One sequence's valid tokens. Each of the two is a slice if it has no gaps, so that nothing is copied."""

    keys: slice | Tensor  # Among all the tokens.
    queries: slice | Tensor  # Among the new ones.
    dense_from: int  # Among the valid ones: the first that a sparse prefill reads densely.


def _places(valid_mask: Tensor, device: torch.device) -> slice | Tensor:
    places = valid_mask.nonzero()[:, 0]
    first = int(places[0]) if len(places) else 0
    return slice(first, first + len(places)) if valid_mask[first : first + len(places)].all() else places.to(device)


def find_spans(valid_mask: Tensor, num_new: int, dense_tokens: int) -> list[Span]:
    """So many of each sequence's last valid tokens are dense. It waits for the device, once."""
    find = partial(_places, device=valid_mask.device)
    return [Span(find(x), find(x[-num_new:]), int(x.sum()) - dense_tokens) for x in valid_mask.cpu()]


def attend_by_sequence(
    q: Tensor, k: Tensor, v: Tensor, spans: list[Span], attend: Callable[[Tensor, Tensor, Tensor, int], Tensor]
) -> Tensor:
    """(batch, tokens, heads, head dim), with zeros for padding. `attend` is `attend_densely` or `attend_sparsely`."""
    outputs = []
    with torch.cuda.device_of(q):
        for n, span in enumerate(spans):
            keys, queries = (x.to(q.device) if isinstance(x, Tensor) else x for x in span[:2])
            out = (own := q[n][:, queries]).transpose(0, 1)
            if own.shape[1]:
                out = attend(own, k[n][:, keys].to(q.dtype), v[n][:, keys].to(q.dtype), span.dense_from)
            if len(out) < q.shape[2]:
                out, valid = out.new_zeros(q.shape[2], *out.shape[1:]), out
                out[queries] = valid
            outputs.append(out.to(q.dtype))
    return torch.stack(outputs) if len(outputs) > 1 else outputs[0][None].contiguous()


def attend_densely(q: Tensor, k: Tensor, v: Tensor, dense_from: int, *, scale: float) -> Tensor:
    """With no mask tensor, which PyTorch's fastest kernels don't take, and for which cuDNN plans at each length."""
    q, k, v = q[None], k[None], v[None]
    if q.is_cuda and not can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, False, True)):
        # The next best kernel can't share keys, and the one after it would hold every logit.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    mask = CausalBias.__new__(CausalBias)  # Its constructor would also allocate a tensor of queries × keys.
    CausalBias.__init__(mask, CausalVariant.LOWER_RIGHT, q.shape[2], k.shape[2])
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=k.shape[1] < q.shape[1])
    return out[0].transpose(0, 1)


def attend_sparsely(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dense_from: int,
    *,
    scale: float,
    density: float | None,
    backend: Backend,
    count: Callable[[Tensor], None],
) -> Tensor:
    """`count` is given each mask."""

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        mask = keep_blocks(score_blocks(queries, keys, scale, backend), dense_from, density)
        return attend_causally(queries, keys, values, mask, scale, backend), mask

    kv_group, outputs = len(q) // len(k), []
    if backend == "triton" and q.is_cuda:
        rehearse(lambda: attend(q[:kv_group], k[:1], v[:1]), ("prefill", q.device, q.dtype, q.shape[2], kv_group))
    step = max(_MOST_PAIRS // (kv_group * count_blocks(k.shape[1], BLOCK_SIZE) ** 2), 1)
    for heads in zip(q.split(step * kv_group), k.split(step), v.split(step), strict=True):
        out, mask = attend(*heads)
        outputs.append(out)
        count(mask)
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]
