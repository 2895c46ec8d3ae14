"""The kernels against the PyTorch path, on queries, keys and values recorded from SmolLM2. It needs a GPU.

python -m benchmarks.openattn_agreement RECORDING

`openattn bench --recording RECORDING` makes the file.
"""

import itertools
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

from openattn_plugin.cli.timing.layer import SingleLayer
from openattn_plugin.cli.timing.recording import Recording
from openattn_plugin.cluster_index.rope import Rotation
from openattn_plugin.cluster_index.usage import new_usage
from openattn_plugin.settings import Settings
from sparseattn_core.cli import print_records
from sparseattn_core.devices import choose_device, describe


def compare(recording: Recording, preset: str, budget: float, dtype: torch.dtype, steps: int) -> dict[str, str]:
    """The recorded layers are the batch. Each back end builds an index of its own."""
    q, k, v = (x.to(choose_device(None), dtype) for x in (recording.queries, recording.keys, recording.values))
    settings, prompt, scale = Settings.from_preset(preset), k.shape[2] - steps, k.shape[3] ** -0.5
    valid_mask = torch.ones_like(k[:, 0, :, 0], dtype=torch.bool)
    outputs: dict[str, list[Tensor]] = {"triton": [], "torch": [], "same index": [], "dense": []}
    for backend in ("triton", "torch"):
        prefill, usage = (q[:, :, :-steps], k[:, :, :prompt], v[:, :, :prompt]), new_usage(q)
        layer = SingleLayer(prefill, valid_mask, Rotation(recording.frequencies), budget, settings, backend)
        for step in range(-steps, 0):
            layer.append(k[:, :, step, None], v[:, :, step, None])
            outputs[backend].append(layer.decode(query := q[:, :, step], scale, usage))
            if backend == "triton":
                batch = replace(layer.batch(layer.length), backend="torch")
                outputs["same index"].append(
                    layer.prepared_index(batch).attend(query, scale, layer.storage.view, batch, usage)
                )
                wide = (x.float() for x in (query[:, :, None], *layer.storage.read(0, layer.length)))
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
