"""`sinksparse bench`."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sinksparse_plugin.cli.timing.call import CallTiming, time_call
from sinksparse_plugin.cli.timing.operator import OperatorTiming, time_operator
from sinksparse_plugin.cli.timing.selection import SelectionTiming, time_selection
from sinksparse_plugin.cli.timing.shapes import SHAPES
from sinksparse_plugin.cli.timing.transformer import TransformerTiming, time_transformer
from sinksparse_plugin.integrations.diffusers.fp8_linear import require_fp8_linear
from sinksparse_plugin.settings import Settings
from sparseattn_core.backends import can_compile
from sparseattn_core.bench import Part, lines, run_parts
from sparseattn_core.devices import choose_device, choose_dtype, describe
from sparseattn_core.errors import InputError
from sparseattn_core.schema import require_share

_GPU_CASES = [("wan-1.3b", 0.3), ("wan-1.3b", 0.15), ("z-image", 0.3), ("z-image-1024", 0.3), ("wan-14b", 0.3)]


def _cases(names: list[str], densities: list[float], device: torch.device) -> list[tuple[str, float]]:
    for density in densities:
        require_share("density", density)
    if unknown := [name for name in names if name not in SHAPES]:
        raise InputError(f"There is no shape {unknown[0]!r}. Choose from: {', '.join(SHAPES)}.")
    usual = _GPU_CASES if device.type == "cuda" else [("small-wan", 0.3)]
    if not names and not densities:
        return usual
    return [(name, density) for name in names or dict(usual) for density in densities or [0.3]]


def run_bench(
    names: list[str],
    densities: list[float],
    part: str,
    method: dict[str, Any],
    compiles: bool,
    fp8_linear: bool,
    device_name: str | None,
    as_json: bool,
) -> None:
    settings, device = Settings.from_preset(**method), choose_device(device_name)
    cases, dtype = _cases(names, densities, device), choose_dtype("bfloat16", device)
    compiles = compiles and can_compile(device)
    if fp8_linear:
        if part not in ("all", "call"):
            raise InputError("--fp8-linear is timed only in a whole call with no masks. Give --part call.")
        require_fp8_linear(device, dtype)

    def measure(time: Callable[..., Any], case: tuple[str, float], **options: bool) -> Any:
        torch.compiler.reset()
        gc.collect()  # The case before must not count in this one's peak memory.
        torch.manual_seed(0)
        return time(SHAPES[case[0]], settings, case[1], device, dtype, **options)

    with_masks = partial(measure, time_transformer, compiles=compiles)
    no_masks = partial(measure, time_call, compiles=compiles, fp8_linear=fp8_linear)
    parts = {
        "operator": Part("The operator", cases, partial(measure, time_operator), _operator_row),
        "selection": Part("The operator with no masks", cases, partial(measure, time_selection), _selection_row),
        "call": Part("One transformer call with no masks, on random weights", cases, no_masks, _call_row),
        "transformer": Part("One transformer call with masks, on random weights", cases, with_masks, _transformer_row),
    }
    context = {"device": describe(device), "settings": settings.model_dump()}
    run_parts(parts, part, f"{describe(device)}; {settings}", context, as_json)


def _common_cells(timing: OperatorTiming | SelectionTiming | CallTiming | TransformerTiming) -> dict[str, str]:
    numbers = {"density": f"{timing.density:.3f}", "error": f"{timing.relative_error:.0e}"}
    return {"shape": timing.shape, "back end": timing.backend, "precision": timing.precision, **numbers}


def _operator_row(timing: OperatorTiming) -> dict[str, str]:
    times = {f"{name} ms": f"{time:.2f}" for name, time in timing.milliseconds.items()}
    ratios = {f"{name}, speed-up": f"{ratio:.2f}×" for name, ratio in timing.speed_ups.items()}
    return {**_common_cells(timing), **times, **ratios, "TFLOP/s": f"{timing.teraflops:.3g}"}


def _selection_row(timing: SelectionTiming) -> dict[str, str]:
    return _common_cells(timing) | {
        "ms": lines(timing.milliseconds, "{:.2f}"),
        "speed-up": lines(timing.speed_ups, "{:.2f}×"),
    }


def _call_row(timing: CallTiming) -> dict[str, str]:
    peaks = {name: f", {peak:.2f} GB" for name, peak in timing.peak_gigabytes.items()}
    calls = (
        f"{name}: {time:.1f} ms, {timing.speed_ups[name]:.2f}×{peaks.get(name, '')}"
        for name, time in timing.milliseconds.items()
    )
    return _common_cells(timing) | {"time, speed-up over stock and peak memory": "\n".join(calls)}


def _transformer_row(timing: TransformerTiming) -> dict[str, str]:
    cells = {
        "ms": lines(timing.milliseconds, "{:.1f}"),
        "peak GB": lines(timing.peak_gigabytes, "{:.2f}"),
        "speed-up": lines(timing.speed_ups, "{:.2f}×"),
        "calibration's cost": f"{timing.calibration_cost:.2f}×",
        "seconds to compile": lines(timing.compile_seconds, "{:.0f}"),
    }
    return _common_cells(timing) | {name: cell for name, cell in cells.items() if cell}
