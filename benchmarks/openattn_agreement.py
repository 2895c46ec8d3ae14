"""The kernels against the PyTorch path, on queries, keys and values recorded from SmolLM2. It needs a GPU.

python -m benchmarks.openattn_agreement RECORDING

`openattn bench --recording RECORDING` makes the file.
"""

import itertools
from pathlib import Path

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

from openattn_plugin.layer import Context, OpenAttentionLayer, Plan
from openattn_plugin.ops.layout import choose_layout
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.usage import new_usage
from openattn_plugin.timing.recording import Recording
from sparseattn_core.cli import print_records
from sparseattn_core.devices import choose_device, describe


def compare(recording: Recording, preset: str, budget: float, dtype: torch.dtype, steps: int) -> dict[str, str]:
    """The recorded layers are the batch. Each back end builds an index of its own."""
    q, k, v = (x.to(choose_device(None), dtype) for x in (recording.queries, recording.keys, recording.values))
    settings, prompt, scale = Settings.from_preset(preset), k.shape[2] - steps, k.shape[3] ** -0.5
    plan = Plan(settings, (choose_layout(prompt, prompt, budget, settings),) * len(k))
    is_real, positions = torch.ones_like(k[:, 0, :, 0], dtype=torch.bool), torch.arange(k.shape[2])[None]
    outputs: dict[str, list[Tensor]] = {"triton": [], "torch": [], "same index": [], "dense": []}
    for backend in ("triton", "torch"):
        layer, usage = OpenAttentionLayer(), new_usage(q)
        context = Context(plan, is_real, [k.shape[2]] * len(k), recording.frequencies, backend)
        layer.update(k[:, :, :prompt], v[:, :, :prompt])
        layer.observe(q[:, :, :-steps], positions[:, -q.shape[2] : -steps], is_real, recording.frequencies)
        for step in range(-steps, 0):
            rows, query = layer.update(k[:, :, step, None], v[:, :, step, None]), q[:, :, step]
            outputs[backend].append(layer.decode(query, scale, context, usage))
            if backend == "triton":
                index, indexed = layer.indexed(context)
                outputs["same index"].append(index.attend(query, scale, indexed, usage, settings, "torch"))
                wide = (x.float() for x in (query[:, :, None], *rows))
                outputs["dense"].append(F.scaled_dot_product_attention(*wide, enable_gqa=True)[:, :, 0])

    def error(found: str, expected: str) -> str:
        a, b = (torch.stack(outputs[name]).float() for name in (found, expected))
        return f"{(a - b).norm() / b.norm():.1e}"

    return {
        "preset": preset,
        "dtype": str(dtype).removeprefix("torch."),
        "budget": f"{budget:.0%}",
        "Triton against PyTorch, same index": error("triton", "same index"),
        "Triton against dense": error("triton", "dense"),
        "PyTorch against dense": error("torch", "dense"),
    }


def main(recording: Path, steps: int = 32) -> None:
    tensors = Recording.load(recording)
    cases = itertools.product(("default", "paper"), (0.01, 0.05), (torch.bfloat16, torch.float16))
    rows = [compare(tensors, *case, steps) for case in cases]
    print_records(f"Relative error of the attention output, {describe(choose_device(None))}", rows)


if __name__ == "__main__":
    typer.run(main)
