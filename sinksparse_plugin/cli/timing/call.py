"""One whole transformer call with no masks, beside stock and diffusers' own sparse back end."""

import copy
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.compiler.config
from torch import Tensor

from sinksparse_plugin.cli.timing.operator import choices_for
from sinksparse_plugin.cli.timing.recording import recorded_inputs
from sinksparse_plugin.cli.timing.selection import require_as_close_as_pytorch
from sinksparse_plugin.cli.timing.shapes import Shape, resident_gigabytes
from sinksparse_plugin.integrations.diffusers.adapters import adapter_for
from sinksparse_plugin.integrations.diffusers.fp8_linear import quantise_linears
from sinksparse_plugin.integrations.diffusers.inference import load_processors
from sinksparse_plugin.integrations.diffusers.processor_access import (
    attention_modules,
    get_processors,
    set_attn_processor,
)
from sinksparse_plugin.selection.attention import sparse_attention
from sinksparse_plugin.settings import Settings
from sparseattn_core.devices import extra_gigabytes, median_seconds, require_close

_PEER = "comfy_kitchen_sol"
_TOLERANCE = 0.2  # Against stock's output. Sparsity and FP8 both change it, and only a broken call this much.


@dataclass(frozen=True)
class CallTiming:
    shape: str
    layers: int
    backend: str
    precision: str
    density: float
    relative_error: float  # Of the output against stock's: the largest of ours.
    milliseconds: dict[str, float]
    peak_gigabytes: dict[str, float]  # Weights included. Measured on CUDA only.
    speed_ups: dict[str, float]  # Over stock.


def _peer_processors(model: Any) -> dict[str, Any]:
    """In the layers that ours would take. The peer has no cross-attention."""
    processors, layers = get_processors(model), set(adapter_for(model).layers(model))
    for key, (attn, _) in attention_modules(model).items():
        if attn in layers:
            processors[key] = copy.copy(attn.processor)
            processors[key]._attention_backend = _PEER
    return processors


def _call(model: Any, arguments: tuple[Any, ...], processors: dict[str, Any], stance: str) -> Tensor:
    set_attn_processor(model, processors)
    with torch.compiler.set_stance(stance):
        return model(*arguments, return_dict=False)[0][0]


@torch.no_grad()
def time_call(
    shape: Shape,
    settings: Settings,
    density: float,
    device: torch.device,
    dtype: torch.dtype,
    compiles: bool,
    fp8_linear: bool,
    batch: int = 1,
) -> CallTiming:
    options: dict[str, Any] = {"density": density, "block_size": settings.block_size, **settings.rounding()}
    # Random weights leave the output nearly blind to attention, so the operator is checked on recorded inputs.
    require_as_close_as_pytorch(
        partial(sparse_attention, **options), recorded_inputs(2, shape.tokens, shape.head_dim, device, dtype)
    )
    stock_model, arguments = shape.random_model(device, dtype, batch)
    models = {"": stock_model}
    if fp8_linear:
        quantise_linears(models.setdefault(", FP8 linear", copy.deepcopy(stock_model)))
    has_peer = device.type == "cuda" and shape.head_dim == 128 and importlib.util.find_spec("comfy_kitchen")

    contenders: dict[str, Callable[[], Tensor]] = {}
    weights = {}
    for linear, model in models.items():
        methods = {"stock": get_processors(model), "ours": load_processors(model, **options)}
        methods |= {_PEER: _peer_processors(model)} if has_peer else {}
        stances = {} if compiles and linear else {"": "force_eager"}
        if compiles:
            model.compile_repeated_blocks()
            stances[", compiled"] = "default"
        for label, stance in stances.items():
            for method, processors in methods.items():
                contenders[method + label + linear] = partial(_call, model, arguments, processors, stance)
                weights[method + label + linear] = resident_gigabytes(model)

    with torch.compiler.config.patch(recompile_limit=64, automatic_dynamic_shapes=False):  # type: ignore[attr-defined]
        expected = contenders["stock"]()
        errors = {name: require_close(work(), expected, name, _TOLERANCE) for name, work in contenders.items()}
        seconds = median_seconds(contenders, device, rounds=3)
        peaks = {name: weights[name] + extra_gigabytes(x, device) for name, x in contenders.items() if expected.is_cuda}
    backend, pattern = choices_for(settings, shape.like(device, dtype), density)
    return CallTiming(
        shape=shape.name,
        layers=shape.layers,
        backend=backend,
        precision=pattern.bits,
        density=density,
        relative_error=max(error for name, error in errors.items() if name.startswith("ours")),
        milliseconds={name: 1e3 * time for name, time in seconds.items()},
        peak_gigabytes=peaks,
        speed_ups={name: seconds["stock"] / time for name, time in seconds.items()},
    )
