"""`openattn bench`."""

import re
from pathlib import Path

import torch

from openattn_plugin.cli.chat import Chat
from openattn_plugin.cli.recipe import Recipe
from openattn_plugin.cli.timing.build import BuildTiming, time_build
from openattn_plugin.cli.timing.generation import GenerationTiming, time_generation
from openattn_plugin.cli.timing.model import fits_in_memory
from openattn_plugin.cli.timing.recording import Recording
from openattn_plugin.cli.timing.step import StepTiming, time_step
from openattn_plugin.cli.timing.workload import Workload
from openattn_plugin.cluster_index.layout import READ_ALL, Budget, choose_layout, require_budget
from openattn_plugin.settings import Settings
from sparseattn_core.bench import Part, lines, run_parts
from sparseattn_core.devices import choose_device, choose_dtype, describe
from sparseattn_core.errors import InputError
from sparseattn_core.outputs import prepare_output
from sparseattn_core.paths import expanded

Case = tuple[int, int, Settings]  # With the batch and the tokens first.
_NEW_TOKENS = 512


def _parse_shape(text: str, budget: Budget, settings: Settings) -> Case:
    if not (match := re.fullmatch(r"([1-9]\d*)[x×]([1-9]\d*)(k?)", text.lower())):
        raise InputError(f"The shape {text!r} must be BATCHxTOKENS, such as 8x128K.")
    batch, tokens = int(match[1]), int(match[2]) * (1024 if match[3] else 1)
    if choose_layout(tokens, tokens, budget, settings) == READ_ALL:
        raise InputError(f"The shape {text} is too short for the budget {budget}. Raise one of them.")
    return batch, tokens, settings


def _recording(path: Path | None, device: torch.device) -> Recording:
    if path is not None:
        if expanded(path).exists():
            return Recording.load(path)
        prepare_output(path, overwrite=False)
    chat = Chat(Recipe.load("smollm2-135m", "openattn"), device)
    recording = Recording.of(chat.model, chat.tokenizer)
    if path is not None:
        recording.save(path)
    return recording


def run_bench(
    names: list[str] | None,
    part: str,
    budget: Budget,
    presets: list[str],
    with_static: bool,
    file: Path | None,
    device_name: str | None,
    as_json: bool,
) -> None:
    require_budget(budget)
    settings, device = list(map(Settings.from_preset, presets)), choose_device(device_name)
    names = names or (["1x32K", "1x128K", "8x32K", "8x128K"] if device.type == "cuda" else ["1x4K"])
    shapes = [_parse_shape(name, budget, preset) for name in names for preset in settings]
    whole = [case for case in shapes if fits_in_memory(*case[:2], device)]
    if part == "generate" and not whole:
        raise InputError(
            "Timing generate() needs a CUDA GPU with room for an 8B model and its cache. Try a smaller shape."
        )
    recording, dtype = _recording(file, device), choose_dtype("bfloat16", device)

    def workload(case: Case) -> Workload:
        torch.manual_seed(0)
        return Workload(recording, *case[:2], budget, case[2], device, dtype)

    def generation(case: Case) -> GenerationTiming:
        return time_generation(workload((1, *case[1:])), case[0], _NEW_TOKENS, with_static)

    singles = list(dict.fromkeys((1, tokens, preset) for _, tokens, preset in shapes))
    parts = {  # generate() comes first, so that its warm-up includes compiling the kernels.
        "generate": Part("A token in generate()", whole, generation, _generation_row),
        "step": Part("One layer's decode step", shapes, lambda shape: time_step(workload(shape)), _step_row),
        "build": Part("Building one layer's index", singles, lambda shape: time_build(workload(shape)), _build_row),
    }
    context = {"device": describe(device), "budget": budget, "settings": [preset.in_use() for preset in settings]}
    run_parts(parts, part, f"{describe(device)}; budget {budget}", context, as_json)


def _step_row(timing: StepTiming) -> dict[str, str]:
    return {
        "batch × tokens": f"{timing.batch} × {timing.tokens:,}",
        "preset": timing.preset,
        "back end": timing.backend,
        "tokens read": f"{timing.rows_read:.2%}",
        "bytes read": f"{timing.bytes_read:.1%}",
        "cluster sizes": " / ".join(map(str, timing.cluster_rows)),
        "error": f"{timing.relative_error:.0e}",
        "µs": lines(timing.microseconds, "{:.1f}"),
        "speed-up": f"{timing.speed_up:.2f}×",
        "TB/s": lines(timing.terabytes_a_second, "{:.2f}"),
    }


def _build_row(timing: BuildTiming) -> dict[str, str]:
    return {
        "tokens": f"{timing.tokens:,}",
        "preset": timing.preset,
        "back end": timing.backend,
        **{f"{name} ms": f"{time:.1f}" for name, time in timing.milliseconds.items()},
        "share of the prefill": f"{timing.time_share:.1%}",
        "share of the cache's memory": f"{timing.memory_share:.1%}",
    }


def _generation_row(timing: GenerationTiming) -> dict[str, str]:
    return {
        "batch × tokens": f"{timing.batch} × {timing.tokens:,}\n{timing.preset}",
        "ms a token": lines(timing.milliseconds, "{:.2f}"),
        "sparse, against": lines(timing.speed_ups, "{:.2f}×"),
        "bytes read": f"{timing.bytes_read:.1%}",
        "TB/s": lines(timing.terabytes_a_second, "{:.2f}"),
        "error": f"{timing.relative_error:.0e}",
        "first step, ms": lines(timing.first_milliseconds, "{:.0f}"),
        "slowest other, ms": lines(timing.slowest_milliseconds, "{:.0f}"),
        "seconds to compile": lines(timing.warm_up_seconds, "{:.0f}"),
        "tokens to gain on": lines(timing.repaid_after, "{:.0f}"),
    }
