"""One whole transformer call with masks: stock, under calibration and sparse, with its blocks compiled and not."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sinksparse_plugin.cli.timing.masks import unequal_masks
from sinksparse_plugin.cli.timing.operator import choices_for, tolerance_of
from sinksparse_plugin.cli.timing.shapes import Shape, resident_gigabytes
from sinksparse_plugin.integrations.diffusers.adapters import adapter_for
from sinksparse_plugin.integrations.diffusers.calibration import Calibration
from sinksparse_plugin.integrations.diffusers.inference import load_processors
from sinksparse_plugin.integrations.diffusers.processor_access import get_processors, layer_of, set_attn_processor
from sinksparse_plugin.masks.calibrated import Masks
from sinksparse_plugin.masks.header import MaskSet, MasksHeader, Phase, Provenance
from sinksparse_plugin.settings import Settings
from sparseattn_core.block_sparse.blocks import count_blocks
from sparseattn_core.devices import extra_gigabytes, median_seconds, require_close, timed


@dataclass(frozen=True)
class TransformerTiming:
    shape: str
    layers: int
    backend: str
    precision: str
    density: float
    relative_error: float  # The largest against the PyTorch path, of the first attention and of the whole output.
    milliseconds: dict[str, float]
    compile_seconds: dict[str, float]  # Of the first compiled call, which the compiler's caches shorten.
    peak_gigabytes: dict[str, float]  # Weights included. Measured on CUDA only.
    speed_ups: dict[str, float]
    calibration_cost: float  # In stock calls.


def masks_for(model: Any, shape: Shape, settings: Settings, density: float, device: torch.device) -> Masks:
    adapter, blocks = adapter_for(model), count_blocks(math.prod(shape.grid), settings.block_size)
    sets = [MaskSet(transformer="transformer", grid=shape.grid, phases=[Phase(calls=1)])]
    fingerprints = {"transformer": adapter.fingerprint(model)}
    header = MasksHeader(settings=settings, provenance=Provenance(), fingerprints=fingerprints, sets=sets)
    return Masks(header, [unequal_masks(len(adapter.layers(model)), shape.heads, blocks, density, device)[None].cpu()])


def _with_first_attention(model: Any, work: Callable[[], Tensor], processors: dict[str, Any]) -> list[Tensor]:
    """The first layer's attention, and the output, which random weights leave nearly blind to attention."""
    set_attn_processor(model, processors)
    first, seen = layer_of(adapter_for(model).layers(model)[0].processor), []
    attend = first.attend

    def record(*arguments: Any) -> Tensor:
        seen.append(attend(*arguments).clone())  # A compiled block goes on to reuse the result's memory.
        return seen[0]

    first.attend = record
    output = work()
    del first.attend
    return [*seen, output]


@torch.no_grad()
def time_transformer(
    shape: Shape, settings: Settings, density: float, device: torch.device, dtype: torch.dtype, compiles: bool
) -> TransformerTiming:
    model, arguments = shape.random_model(device, dtype)
    resident = resident_gigabytes(model)
    masks, calibration = (
        masks_for(model, shape, settings, density, device),
        Calibration(model, **settings.model_dump()),
    )
    _, pattern = choices_for(settings, shape.like(device, dtype), masks.density)
    stock, sparse = get_processors(model), load_processors(model, masks)

    def call(stance: str = "force_eager") -> Tensor:
        with torch.compiler.set_stance(stance):
            return model(*arguments, return_dict=False)[0][0]

    def call_with(processors: dict[str, Any], stance: str = "force_eager") -> Tensor:
        set_attn_processor(model, processors)
        return call(stance)

    def calibrate() -> Tensor:
        set_attn_processor(model, stock)
        with calibration:
            return call()

    expected = _with_first_attention(model, call, load_processors(model, masks, backend="torch", int8_qk=False))
    contenders: dict[str, Callable[[], Tensor]] = {
        "stock": partial(call_with, stock),
        "calibration": calibrate,
        "sparse": partial(call_with, sparse),
    }
    compile_seconds = {}
    if compiles:
        model.compile_repeated_blocks(fullgraph=True)
        for name, processors in (("stock", stock), ("sparse", sparse)):
            contenders[f"{name}, compiled"] = partial(call_with, processors, "default")
            compile_seconds[name] = timed(contenders[f"{name}, compiled"], device)[1]
    error = max(
        require_close(found, reference, name, tolerance_of(pattern))
        for name, work in contenders.items()
        if name.startswith("sparse")
        for found, reference in zip(_with_first_attention(model, work, sparse), expected, strict=True)
    )
    del expected

    seconds = median_seconds(contenders, device, rounds=3)
    ratios = {"uncompiled": ("stock", "sparse")}
    if compiles:
        ratios |= {
            "against stock": ("stock", "sparse, compiled"),
            "both compiled": ("stock, compiled", "sparse, compiled"),
        }
    return TransformerTiming(
        shape=shape.name,
        layers=shape.layers,
        backend=sparse.report().backend,
        precision=pattern.bits,
        density=masks.density,
        relative_error=error,
        milliseconds={name: 1e3 * time for name, time in seconds.items()},
        compile_seconds=compile_seconds,
        peak_gigabytes={
            name: resident + extra_gigabytes(work, device) for name, work in contenders.items() if device.type == "cuda"
        },
        speed_ups={name: seconds[slow] / seconds[fast] for name, (slow, fast) in ratios.items()},
        calibration_cost=seconds["calibration"] / seconds["stock"],
    )
