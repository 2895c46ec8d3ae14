"""Where a compiled transformer call with no masks spends its time, with random weights. It needs a GPU.

python -m benchmarks.sinksparse_profile SHAPE [--fp8-linear]
"""

from collections import Counter

import torch
import typer
from torch.profiler import ProfilerActivity, profile

import sinksparse_plugin as sinksparse
from sinksparse_plugin.cli.timing.shapes import SHAPES
from sinksparse_plugin.integrations.diffusers.fp8_linear import quantise_linears
from sparseattn_core.cli import print_records
from sparseattn_core.devices import choose_device, describe, median_seconds

_KINDS = {
    "attention on the kept blocks": ("_attention_kernel", "_list_kernel", "_schedule_kernel"),
    "masses and corrections": ("masses_kernel", "_corrections_kernel", "_denominators_kernel"),
    "regrouping and scores": (
        "halve",
        "anchors",
        "features_k",
        "sample_k",
        "cub::",
        "_score_k",
        "histogram",
        "_keep_k",
    ),
    "norms, RoPE, gathering and rounding": ("_projection_kernel", "_gather_kernel", "_int8_kernel", "_centres_kernel"),
    "compiled elementwise work": ("triton_",),
    "matrix products": ("nvjet", "gemm", "cutlass"),
}


def _kind(kernel: str) -> str:
    return next((kind for kind, marks in _KINDS.items() if any(mark in kernel for mark in marks)), "other kernels")


@torch.no_grad()
def main(shape: str, density: float = 0.15, fp8_linear: bool = False) -> None:
    device = choose_device(None)
    model, arguments = SHAPES[shape].random_model(device, torch.bfloat16)
    if fp8_linear:
        quantise_linears(model)
    model.compile_repeated_blocks()
    with sinksparse.apply(model, density=density):
        whole = 1e3 * median_seconds({"call": lambda: model(*arguments)}, device, rounds=5)["call"]
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            median_seconds({"call": lambda: model(*arguments)}, device, rounds=3)
    times: Counter[str] = Counter()
    for event in profiler.key_averages():
        times[_kind(event.key)] += event.self_device_time_total / 4e3  # With the warm-up, there were four calls.
    rows = [*times.most_common(), ("the whole call", whole)]
    print_records(f"{shape}, {describe(device)}", ({"work": kind, "ms": f"{time:.1f}"} for kind, time in rows))


if __name__ == "__main__":
    typer.run(main)
