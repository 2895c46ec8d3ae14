"""A decode step whose layers are compiled around an opaque attention.

The compiler never sees the cache, so every layer, length and prompt shares one compilation of one layer. transformers'
own route compiles the whole model with its cache's tensors, and so again whenever those are new.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from openattn_plugin.attention.replay import Attend
from openattn_plugin.integrations.transformers.adapter import Adapter
from openattn_plugin.integrations.transformers.routing import STEP_KEYWORD, unread_mask
from sparseattn_core.tickets import issue_ticket


def _layer_step(layer: Any, ticket: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return layer.forward(*args, **kwargs, **{STEP_KEYWORD: ticket})


@functools.cache
def _compiled_layer_step() -> Callable[..., Tensor]:
    # At batch 1 the tuning makes products into reductions, which beat cuBLAS there. The threshold keeps their inputs
    # from being computed again for each output.
    return torch.compile(_layer_step, options={"coordinate_descent_tuning": True, "realize_opcount_threshold": 6})


def decoder_step(adapter: Adapter, inputs: dict[str, Tensor], attends: Sequence[Attend]) -> Tensor:
    """The last hidden states (batch, 1, width), from the decoder's own `forward` on compiled layers and no cache."""
    decoder, compiled = copy.copy(adapter.decoder), list(map(copy.copy, adapter.blocks))
    for stand_in, block, attend in zip(compiled, adapter.blocks, attends, strict=False):
        stand_in.forward = functools.partial(_compiled_layer_step(), block, issue_ticket(attend))
    vars(decoder)[adapter.behaviour.layers[0].name.partition(".")[0]] = compiled
    mask = unread_mask(inputs["position_ids"])  # To make one, transformers would wait for the device.
    return type(decoder).forward(decoder, **inputs, attention_mask=mask, use_cache=False)[0]
