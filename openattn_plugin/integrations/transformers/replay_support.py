"""Why an answer's steps can't be replayed, if they can't."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from openattn_plugin.integrations.transformers.adapter import Adapter

_GLOBAL_HOOKS = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
OUTPUT_OPTIONS = "output_hidden_states", "output_attentions", "output_router_logits"
_DRAFT_OPTIONS = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")


def unsupported_device_reason(adapter: Adapter) -> str | None:
    devices = {parameter.device for parameter in adapter.decoder.parameters()}
    if len(devices) > 1 or adapter.is_tensor_parallel:
        return "the model is on several devices"
    return None if (kind := devices.pop().type) == "cuda" else f"the device is {kind}"


def unsupported_call_reason(adapter: Adapter, option: Callable[[str], Any]) -> str | None:
    """`option` gives an option of `generate()` by name."""
    decoder, quantizer = adapter.decoder, getattr(adapter.model, "hf_quantizer", None)
    reasons = {
        "it was asked for": option("disable_compile"),
        "beam search moves the cache at each step": (option("num_beams") or 1) > 1,
        "drafts are checked between the steps": any(option(name) is not None for name in _DRAFT_OPTIONS),
        "each layer's output is asked for": any(map(option, OUTPUT_OPTIONS)),
        "a layer has a recurrent state": adapter.behaviour.has_recurrent_state,
        "a layer reads more of the cache than its own keys and values": adapter.behaviour.needs_cache,
        "the layers are not one list of attention layers with one head size": not _has_plain_layers(adapter),
        "the model is in training mode": decoder.training,
        "autocast is on": torch.is_autocast_enabled("cuda"),
        "the rotary position changes with the length": adapter.rope.depends_on_length,
        "the quantised weights can't be compiled": quantizer is not None and not quantizer.is_compileable,
        "a module has a hook, which a replay would skip": any(_GLOBAL_HOOKS)
        or any(_is_hooked(module) for module in decoder.modules() if module is not decoder),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _has_plain_layers(adapter: Adapter) -> bool:
    held = getattr(adapter.decoder, adapter.behaviour.layers[0].name.partition(".")[0])
    is_whole_list = isinstance(held, nn.ModuleList) and list(held) == adapter.blocks
    return is_whole_list and len({layer.head_dim for layer in adapter.behaviour.layers}) == 1


def unsupported_step_reason(forward: Callable[..., Any], keywords: dict[str, Any]) -> str | None:
    """From the decoder's `forward` and its arguments."""
    if not (inspect.ismethod(forward) and forward.__module__.startswith("transformers.models.")):
        return "the decoder's forward method is not stock"
    if keywords.get("position_ids") is None:
        return "the step has no positions"
    return None


def _is_hooked(module: nn.Module) -> bool:
    """transformers' own hooks stay on a model for good, and do nothing unless a layer's output is asked for."""
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    is_foreign = any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)
    return is_foreign or hasattr(module, "_hf_hook")
