"""One whole transformer call: stock, under calibration, and sparse."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sinksparse_plugin.calibration import Calibration
from sinksparse_plugin.inference import apply, load_processors
from sinksparse_plugin.processor_access import get_processors, set_attn_processor
from sinksparse_plugin.settings import Settings
from sinksparse_plugin.timing.shapes import Shape
from sparseattn_core.devices import median_seconds, require_close


@dataclass(frozen=True)
class TransformerTiming:
    shape: str
    layers: int
    backend: str
    density: float
    relative_error: float  # Of the output, against the PyTorch path with the same masks.
    milliseconds: dict[str, float]
    peak_gigabytes: dict[str, float]  # Weights included. Measured on CUDA only.
    speed_up: float
    calibration_cost: float  # In stock calls.


@torch.no_grad()
def time_transformer(
    shape: Shape, settings: Settings, density: float, device: torch.device, dtype: torch.dtype
) -> TransformerTiming:
    model, arguments = shape.random_model(device, dtype)
    calibration = Calibration(model, **settings.model_dump())

    def call() -> Tensor:
        return model(*arguments, return_dict=False)[0][0]

    def calibrate() -> None:
        with calibration:
            call()

    def call_with(processors: dict[str, Any]) -> Tensor:
        set_attn_processor(model, processors)
        return call()

    calibrate()
    masks = calibration.masks(density=density)
    with apply(model, masks, backend="torch"):
        expected = call()
    stock, sparse = get_processors(model), load_processors(model, masks)
    error = require_close(call_with(sparse), expected, "The sparse transformer")
    contenders = {"stock": lambda: call_with(stock), "calibration": calibrate, "sparse": lambda: call_with(sparse)}
    seconds = median_seconds(contenders, device, rounds=3)
    peaks = {}
    if device.type == "cuda":
        for name, work in contenders.items():
            torch.cuda.reset_peak_memory_stats(device)
            work()
            peaks[name] = torch.cuda.max_memory_allocated(device) / 1e9
    return TransformerTiming(
        shape=shape.name,
        layers=shape.layers,
        backend=sparse.report().backend,
        density=sparse.report().density,
        relative_error=error,
        milliseconds={name: 1e3 * time for name, time in seconds.items()},
        peak_gigabytes=peaks,
        speed_up=seconds["stock"] / seconds["sparse"],
        calibration_cost=seconds["calibration"] / seconds["stock"],
    )
