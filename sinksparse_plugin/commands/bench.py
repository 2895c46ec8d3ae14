"""`sinksparse bench`."""

from typing import Any

import torch

from sinksparse_plugin.settings import Settings
from sinksparse_plugin.timing.operator import OperatorTiming, time_operator
from sinksparse_plugin.timing.shapes import SHAPES
from sinksparse_plugin.timing.transformer import TransformerTiming, time_transformer
from sparseattn_core.bench import Part, run_parts
from sparseattn_core.devices import choose_device, choose_dtype, describe
from sparseattn_core.errors import InputError
from sparseattn_core.schema import require_share


def run_bench(
    names: list[str] | None, part: str, density: float, method: dict[str, Any], device_name: str | None, as_json: bool
) -> None:
    require_share("density", density)
    settings, device = Settings.from_preset(**method), choose_device(device_name)
    names = names or (["wan-1.3b", "z-image", "wan-14b"] if device.type == "cuda" else ["small-wan"])
    if unknown := [name for name in names if name not in SHAPES]:
        raise InputError(f"There is no shape {unknown[0]!r}. Choose from: {', '.join(SHAPES)}.")
    torch.manual_seed(0)
    arguments = settings, density, device, choose_dtype("bfloat16", device)
    shapes = [SHAPES[name] for name in names]
    parts = {
        "operator": Part("The operator", shapes, lambda shape: time_operator(shape, *arguments), _operator_row),
        "transformer": Part(
            "One transformer call, with random weights",
            shapes,
            lambda shape: time_transformer(shape, *arguments),
            _transformer_row,
        ),
    }
    context = {"device": describe(device), "settings": settings.model_dump()}
    run_parts(parts, part, f"{describe(device)}; {settings}", context, as_json)


def _common_cells(timing: OperatorTiming | TransformerTiming) -> dict[str, str]:
    return {
        "shape": timing.shape,
        "back end": timing.backend,
        "density": f"{timing.density:.3f}",
        "error": f"{timing.relative_error:.0e}",
        **{f"{name} ms": f"{time:.2f}" for name, time in timing.milliseconds.items()},
        "speed-up": f"{timing.speed_up:.2f}×",
    }


def _operator_row(timing: OperatorTiming) -> dict[str, str]:
    return {**_common_cells(timing), "TFLOP/s": f"{timing.teraflops:.3g}"}


def _transformer_row(timing: TransformerTiming) -> dict[str, str]:
    peaks = {f"{name} GB": f"{size:.2f}" for name, size in timing.peak_gigabytes.items()}
    return {**_common_cells(timing), "calibration": f"{timing.calibration_cost:.2f}×", **peaks}
