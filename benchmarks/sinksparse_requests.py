"""`apply` with no settings, on requests of any size, at Wan2.1-1.3B's width with random weights.

python -m benchmarks.sinksparse_requests

It needs a GPU and peft.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import diffusers
import peft
import torch
import triton
import typer

import sinksparse_plugin as sinksparse
from sinksparse_plugin.attention.report import Stats
from sinksparse_plugin.cli.timing.shapes import SHAPES
from sparseattn_core.devices import describe, median_seconds, timed

_LENGTHS, _DEVICE = (256, 1024, 4096, 12_288, 15_360, 18_432, 24_576), torch.device("cuda")
_SHAPE = replace(SHAPES["wan-1.3b"], layers=10)


def _show(**row: Any) -> None:
    print(json.dumps({name: round(x, 3) if isinstance(x, float) else x for name, x in row.items()}), flush=True)


def _ratio(work: Callable[[], object], baseline: Callable[[], object], rounds: int) -> float:
    """The median of rounds in which each runs twice, once after the other, since a hot GPU slows the next run down."""
    times = [[timed(x, _DEVICE)[1] for x in (baseline, work, work, baseline)] for _ in range(1 + rounds)][1:]
    return median((first + second) / (before + after) for before, first, second, after in times)


def lengths(model: Any, inputs: tuple[Any, ...]) -> None:
    """Times against stock's: with no settings, and with a density, which is sparse whether or not that pays."""
    models = {"stock": model, "no settings": copy.deepcopy(model), "density 0.15": copy.deepcopy(model)}
    runs = sinksparse.apply(models["no settings"]), sinksparse.apply(models["density 0.15"], density=0.15)
    for compiles, length in product((False, True), _LENGTHS):
        if compiles and length == _LENGTHS[0]:
            for own in models.values():
                own.compile_repeated_blocks(fullgraph=True, dynamic=True)
        latents, before = inputs[0].new_empty(1, 16, length // 256, 32, 32).normal_(), runs[0].report().sparse_calls
        stock, plain, forced = (partial(own, latents, *inputs[1:]) for own in models.values())
        ratios = {"no settings": _ratio(plain, stock, rounds=60 if length <= 4096 else 8)}
        if length > 4096:
            ratios["density 0.15"] = _ratio(forced, stock, rounds=8)
        _show(tokens=length, compiled=compiles, is_sparse=runs[0].report().sparse_calls > before, **ratios)


def mixed_requests(model: Any) -> None:
    model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights="gaussian"))
    pipe = diffusers.WanPipeline(None, None, None, diffusers.UniPCMultistepScheduler(), model)
    pipe.set_progress_bar_config(disable=True)
    text = torch.randn(1, 512, model.config.text_dim, device=_DEVICE)
    sizes = (480, 832, 81), (832, 480, 65), (544, 960, 49)
    with sinksparse.apply(pipe) as run:
        for (height, width, frames), steps, strength in product(sizes, (4, 6), (0.0, 0.8)):
            request = {"height": height, "width": width, "num_frames": frames, "num_inference_steps": steps}
            pipe(
                prompt_embeds=text,
                **request,
                guidance_scale=1,
                attention_kwargs={"scale": strength},
                output_type="latent",
            )
    report = run.report()
    _show(requests=12, sparse_calls=report.sparse_calls, dense_calls=report.dense_calls, backend=report.backend)


def new_sizes() -> None:
    compiled = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **what: compiled.append(what["repr"].partition("[")[0])
    for length in (32_760, 513, 4097, 20_001, 27_280, 50_176):
        q, k, v = torch.randn(3, 1, 12, length, 128, device=_DEVICE, dtype=torch.bfloat16)
        compiled.clear()
        first, *later = (timed(partial(sinksparse.sparse_attention, q, k, v), _DEVICE)[1] for _ in range(3))
        if length != 32_760:  # The first size of all.
            _show(new_tokens=length, set_up_ms=1e3 * (first - min(later)), compiled=compiled)


def error_cost() -> None:
    q, k, v = torch.randn(3, 1, 12, 32_760, 128, device=_DEVICE, dtype=torch.bfloat16)

    def layers(stats: Stats | None) -> None:
        for _ in range(13):  # The error is sampled once in so many calls.
            out = sinksparse.sparse_attention(q, k, v).transpose(1, 2)
            if stats:
                stats.finish_check(stats.start_check(q, k, v, 0, None), out)

    seconds = median_seconds({"with": partial(layers, Stats()), "without": partial(layers, None)}, _DEVICE, rounds=15)
    _show(operator_with_error_sampling=seconds["with"] / seconds["without"])


@torch.no_grad()
def main() -> None:
    print(describe(_DEVICE))
    new_sizes()
    error_cost()
    model, inputs = _SHAPE.random_model(_DEVICE, torch.bfloat16)
    mixed_requests(copy.deepcopy(model))
    lengths(model, inputs)


if __name__ == "__main__":
    typer.run(main)
