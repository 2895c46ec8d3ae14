"""Sending a model's attention calls to the plugin.

Each attention module gets a config of its own that names our function. The model's config stays as it is, so masks
are made as stock attention wants them, and another model with the same config object is not disturbed.
"""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward

from openattn_plugin.attention import eager
from openattn_plugin.attention.metadata import StepMetadata
from openattn_plugin.integrations.transformers.registration import ATTENTION_NAME
from sparseattn_core.dense import without_cudnn
from sparseattn_core.tickets import holder_of

# transformers hands a decoder's unknown keywords down to its attention function. This one has the step's metadata, or
# in a compiled step a ticket for the layer's attention, or in a trial a function that stands in for the attention.
STEP_KEYWORD = "openattn_step"


@torch.library.custom_op("openattn::attend_new_token", mutates_args=())
def _attend_new_token(ticket: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return holder_of(ticket)(q.contiguous(), (k.contiguous(), v.contiguous()), scale)


_attend_new_token.register_fake(lambda ticket, q, k, v, scale: q.new_empty(q.shape))


@dataclass
class RoutedStep:
    metadata: StepMetadata
    numbers: dict[int, int]  # For a module's `layer_idx`, its layer in the cache. One that borrows keys has none.


@torch.compiler.disable
def _attend_eagerly(step: RoutedStep, module: Any, query: Tensor, scale: float) -> Tensor | None:
    layer = step.numbers.get(module.layer_idx)
    return None if layer is None else eager.attend(step.metadata, layer, query, scale)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, Any]:
    step, scale = kwargs.pop(STEP_KEYWORD, None), kwargs.get("scaling") or query.shape[3] ** -0.5
    if isinstance(step, Tensor):  # A compiled layer has no cache, so its key and value are the new token's alone.
        return _attend_new_token(step, query[:, :, 0], key[:, :, 0], value[:, :, 0], scale)[:, None], None
    if isinstance(step, RoutedStep):
        if (output := _attend_eagerly(step, module, query, scale)) is not None:
            return output, None
    elif step is not None:
        return step(module, query, key, value, attention_mask, **kwargs), None
    stock = getattr(module.config, "stock_module", module)
    name = stock.config._attn_implementation
    attend = ALL_ATTENTION_FUNCTIONS.get_interface("sdpa" if name == ATTENTION_NAME else name, eager_attention_forward)
    with without_cudnn() if query.is_cuda and query.shape[2] == 1 else nullcontext():
        return attend(stock, query, key, value, attention_mask, **kwargs)


AttentionInterface.register(ATTENTION_NAME, _attention)
AttentionMaskInterface.register(ATTENTION_NAME, sdpa_mask)


def unread_mask(token_ids: Tensor) -> Tensor:
    """For a step in which no layer reads its mask. transformers passes one with four axes on, and makes none."""
    return token_ids.new_empty(token_ids.shape[-2], 1, 1, 1, dtype=torch.bool)


def attention_modules(decoder: Any) -> dict[str, Any]:
    """By name, the modules that may call an attention function."""
    modules = decoder.named_modules()
    return {
        name: x for name, x in modules if hasattr(x, "layer_idx") and hasattr(x, "config") and _has_attention_name(x)
    }


def _has_attention_name(module: Any) -> bool:
    return any("Attention" in cls.__name__ for cls in type(module).__mro__)


def route(attention: Any) -> Callable[[], None]:
    """Route one attention module, and give the function that undoes it."""
    stock, config = copy.copy(attention), copy.copy(attention.config)
    config._attn_implementation = ATTENTION_NAME
    # Stock attention functions read their own name from the module's config.
    config.stock_module = getattr(stock.config, "stock_module", stock)
    attention.config = config
    return partial(setattr, attention, "config", stock.config)
