"""Sending a model's attention calls to the plugin.

Each attention module gets a config of its own that names our function. The model's config stays as it is, so masks
are made as stock attention wants them, and another model with the same config object is not disturbed.
"""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward

from openattn_plugin.replay.compiled import COMPILED_KEYWORD, attend_new_row

STEP_KEYWORD = "openattn_step"  # The forward hook passes each layer its step under this name.
_NAME = "openattention"
# cuDNN plans again for each new length, which takes longer than the step.
_DECODE_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    if kwargs.get(COMPILED_KEYWORD):
        return attend_new_row(query[:, :, 0], key[:, :, 0], value[:, :, 0], kwargs["scaling"])[:, None], None
    if (step := kwargs.pop(STEP_KEYWORD, None)) is not None:
        out = step(module.layer_idx, query, kwargs)
        if out is not None:
            return out, None
    stock = module.config.stock_module
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(stock.config._attn_implementation, eager_attention_forward)
    with sdpa_kernel(_DECODE_BACKENDS) if query.is_cuda and query.shape[2] == 1 else nullcontext():
        return attend(stock, query, key, value, mask, **kwargs)


AttentionInterface.register(_NAME, _attention)


def route(attention: Any) -> Callable[[], None]:
    """Route one attention module, and give the function that undoes it."""
    stock, config = copy.copy(attention), copy.copy(attention.config)
    config._attn_implementation = _NAME
    config.stock_module = stock  # Stock attention functions read their own name from the module's config.
    attention.config = config
    return partial(setattr, attention, "config", stock.config)
