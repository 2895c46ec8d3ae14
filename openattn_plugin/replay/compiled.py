"""A decode step whose layers are compiled around an opaque attention.

The compiler never sees the cache, so every layer, length and prompt shares one compilation of one layer. transformers'
own route compiles the whole model with its cache's tensors, and so again whenever those are new.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

# From a layer's new queries, keys and values, each (batch, heads, head size), and the scale, to its output.
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]

COMPILED_KEYWORD = "openattn_compiled"  # Tells a layer's attention that its keys and values are the new row alone.
_ATTEND: ContextVar[Attend] = ContextVar("attend")


@torch.library.custom_op("openattn::attend_new_row", mutates_args=())
def attend_new_row(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return _ATTEND.get()(q.contiguous(), k.contiguous(), v.contiguous(), scale)


@attend_new_row.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return q.new_empty(q.shape)


def _layer_step(layer: Any, hidden: Tensor, rotary: tuple[Tensor, Tensor]) -> Tensor:
    return layer.forward(hidden, position_embeddings=rotary, **{COMPILED_KEYWORD: True})


@functools.cache
def _compiled_layer_step() -> Callable[..., Tensor]:
    # At batch 1 the tuning makes products into reductions, which beat cuBLAS there. The threshold keeps their inputs
    # from being computed again for each output.
    return torch.compile(_layer_step, options={"coordinate_descent_tuning": True, "realize_opcount_threshold": 6})


def decoder_step(decoder: Any, token_ids: Tensor, positions: Tensor, attends: Sequence[Attend]) -> Tensor:
    """The last hidden states (batch, 1, width)."""
    hidden = decoder.embed_tokens(token_ids)
    rotary = decoder.rotary_emb(hidden, positions)
    for layer, attend in zip(decoder.layers, attends, strict=True):
        before = _ATTEND.set(attend)
        try:
            hidden = _compiled_layer_step()(layer, hidden, rotary)
        finally:
            _ATTEND.reset(before)
    return decoder.norm(hidden)
