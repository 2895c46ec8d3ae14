"""torchao's FP8 linear layers in a transformer's blocks."""

import importlib.util
import math
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.activations import GELU
from torch import Tensor, nn

from sinksparse_plugin.integrations.diffusers.processor_access import attention_modules
from sinksparse_plugin.integrations.diffusers.processors import require_denoisers
from sparseattn_core.devices import choose_device
from sparseattn_core.errors import UnsupportedError

_LEAST_ACTIVATION = 1e-12  # Without a floor, a token of zeros gets a scale of zero, and turns into NaN.
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_MODULATIONS = ("norm", "mod", "ada")  # They see one vector a sample, so there is no time to gain, and they steer all.


def require_fp8_linear(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 9):
        raise UnsupportedError("FP8 linear layers need an NVIDIA Ada, Hopper or Blackwell GPU.")
    if dtype != torch.bfloat16:
        raise UnsupportedError(f"FP8 linear layers need bfloat16, not {str(dtype).removeprefix('torch.')}.")
    if importlib.util.find_spec("torchao") is None:
        raise UnsupportedError("FP8 linear layers need torchao. Install this package's fp8 extra.")


def block_linears(model: Any) -> list[str]:
    """The names of the linear layers that see a block's tokens. Embeddings and the output's projection are left out."""
    blocks = tuple({key.rsplit(".", 2)[0] + "." for key in attention_modules(model)})
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and type(module.weight) is nn.Parameter  # One that is quantised already is of a subclass.
        and name.startswith(blocks)
        and not any(mark in part.lower() for part in name.split(".")[1:] for mark in (*_MODULATIONS, "lora_"))
        and module.in_features % 16 == module.out_features % 16 == 0
    ]


def _tanh_gelu(x: Tensor) -> Tensor:
    """As a sigmoid. The compiler computes it twice, once for the scale, and its tanh takes longer than the reading."""
    if not torch.compiler.is_compiling():
        return F.gelu(x, approximate="tanh")
    wide = x.float()
    return (wide * torch.sigmoid(wide * _GELU_SLOPE * (1 + 0.044715 * wide * wide))).to(x.dtype)


def with_cheap_gelu(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, GELU) and module.approximate == "tanh":
            module.gelu = _tanh_gelu


def quantise_linears(target: Any) -> None:
    """Put the linear layers of a pipeline's or a transformer's blocks into FP8, in place. Compile them afterwards.

    Each token, and each row of a weight, has a scale of its own.
    """
    models = require_denoisers(target).values()
    linears = {model.get_submodule(name) for model in models for name in block_linears(model)}
    if not linears:
        raise UnsupportedError(f"{type(target).__name__} has no linear layers in its blocks that FP8 can take.")
    for dtype in {linear.weight.dtype for linear in linears}:
        require_fp8_linear(choose_device(None), dtype)
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), activation_value_lb=_LEAST_ACTIVATION, set_inductor_config=False
    )
    for model in models:
        quantize_(model, config, filter_fn=lambda module, name: module in linears)
        with_cheap_gelu(model)
