"""Noticing cheaply that a model's weights, or the LoRAs in force, may have changed."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

_VALUES_PER_TENSOR = 16


class Stamp(NamedTuple):
    """Two stamps of a model are equal unless something was done to it in between."""

    # Of a sample of every parameter, rounded to bfloat16, and of the adapters in force, so it holds in other processes.
    # It is empty if a parameter is offloaded, sharded or packed by a quantiser.
    digest: str
    in_memory: Hashable  # Where each parameter is, how often it has been written to, and the exact sample.
    adapter_names: tuple[str, ...]  # Those that peft's `adapter_names` gives the sequences of the call in progress.


@torch.no_grad()
def stamp_of(model: nn.Module, settings: Hashable = None) -> Stamp:
    """`settings` is whatever else decides the model's outputs. This waits for the device once."""
    samples: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
    places, is_whole, modules = [], True, list(model.modules())
    for parameter in (x for module in modules for x in module._parameters.values() if x is not None):
        is_plain = type(parameter) in (nn.Parameter, Tensor) and not parameter.is_meta and parameter.numel() > 0
        is_whole &= is_plain
        if is_plain:
            # Writing through `.data`, as merging a LoRA does, changes neither of these. The sample catches that.
            places.append((parameter.data_ptr(), 0 if parameter.is_inference() else parameter._version))
            span = 1 + sum(
                (size - 1) * stride for size, stride in zip(parameter.shape, parameter.stride(), strict=True)
            )
            step = max(span // _VALUES_PER_TENSOR - 1, 0)  # The 1 keeps it from following one column.
            samples[parameter.device].append(parameter.as_strided((_VALUES_PER_TENSOR,), (step,)))
        elif not parameter.is_meta:
            places.append((id(parameter), 0 if parameter.is_inference() else parameter._version))
    values = torch.cat([torch.empty(0, device="cpu"), *(torch.cat(x).float().cpu() for x in samples.values())])
    adapters, names = _adapters_in_force(modules), _adapter_names(modules)
    digest = xxhash.xxh3_64_hexdigest(values.bfloat16().float().numpy().tobytes() + f"{adapters}{names}".encode())
    return Stamp(digest if is_whole else "", (tuple(places), values.numpy().tobytes(), adapters, settings), names)


def _adapters_in_force(modules: list[nn.Module]) -> str:
    """The state of peft's layers."""
    layers: list[Any] = [module for module in modules if "base_layer" in module._modules]
    return str([(x.active_adapters, x.disable_adapters, x.merged_adapters, getattr(x, "scaling", 1)) for x in layers])


def _adapter_names(modules: list[Any]) -> tuple[str, ...]:
    """peft passes them to its layers through hooks, which it registers for one call."""
    hooks = (hook for module in modules for hook in module._forward_pre_hooks.values())
    return tuple(next(filter(None, (getattr(hook, "keywords", {}).get("adapter_names") for hook in hooks)), ()))
