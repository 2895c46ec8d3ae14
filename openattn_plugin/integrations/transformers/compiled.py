"""A decode step whose layers are compiled around an opaque attention.

The compiler never sees the cache, so every layer, length and prompt shares one compilation of one layer. transformers'
own route compiles the whole model with its cache's tensors, and so again whenever those are new.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from openattn_plugin.attention.replay import Attend
from openattn_plugin.integrations.transformers.routing import STEP_KEYWORD
from sparseattn_core.tickets import issue_ticket


def _layer_step(layer: Any, hidden: Tensor, rope: tuple[Tensor, Tensor], ticket: Tensor) -> Tensor:
    return layer.forward(hidden, position_embeddings=rope, **{STEP_KEYWORD: ticket})


@functools.cache
def _compiled_layer_step() -> Callable[..., Tensor]:
    # At batch 1 the tuning makes products into reductions, which beat cuBLAS there. The threshold keeps their inputs
    # from being computed again for each output.
    return torch.compile(_layer_step, options={"coordinate_descent_tuning": True, "realize_opcount_threshold": 6})


def decoder_step(decoder: Any, token_ids: Tensor, positions: Tensor, attends: Sequence[Attend]) -> Tensor:
    """The last hidden states (batch, 1, width)."""
    hidden = decoder.embed_tokens(token_ids)
    rope = decoder.rotary_emb(hidden, positions)
    for layer, attend in zip(decoder.layers, attends, strict=False):
        hidden = _compiled_layer_step()(layer, hidden, rope, issue_ticket(attend))
    return decoder.norm(hidden)
