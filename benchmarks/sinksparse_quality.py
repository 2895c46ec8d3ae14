"""PSNR of small-wan's videos, on prompts and seeds that calibration has not seen. It needs a GPU.

python benchmarks/sinksparse_quality.py MASKS [MASKS ...]
"""

import numpy as np
import typer
from torch.nn.attention import SDPBackend, sdpa_kernel

import sinksparse_plugin as sinksparse
from sinksparse_plugin.commands.media import psnr
from sinksparse_plugin.commands.pipeline import Generator
from sinksparse_plugin.commands.recipe import Recipe
from sparseattn_core.cli import print_records, progress_bars, say
from sparseattn_core.devices import choose_device, describe
from sparseattn_core.prompts import load_prompts


def mean_psnr(videos: list[np.ndarray], references: list[np.ndarray]) -> str:
    return f"{np.mean([psnr(*pair) for pair in zip(videos, references, strict=True)]):.1f}"


def main(masks: list[str], prompts: str = "small-wan-test", first_seed: int = 100) -> None:
    device = choose_device(None)
    generator = Generator(Recipe.load("small-wan", "sinksparse"), device)

    def generate(label: str) -> list[np.ndarray]:
        with progress_bars() as bars:
            return [generator.frames(p, seed, bars, label) for seed, p in enumerate(load_prompts(prompts), first_seed)]

    dense, rows = generate("Dense"), []
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        floor = mean_psnr(generate("Dense, on another back end"), dense)
    for file in masks:
        with sinksparse.apply(generator.pipe, file, backend="torch"):
            reference = generate("PyTorch path")
        with sinksparse.apply(generator.pipe, file, backend="triton") as run:
            videos = generate("Triton")
        scores = {"against dense": mean_psnr(videos, dense), "against the PyTorch path": mean_psnr(videos, reference)}
        rows.append({"masks": file, "density": f"{run.report().density:.3f}", **scores})
    print_records("Mean PSNR of the Triton path, in dB", rows)
    say(f"Dense against dense on another attention back end: {floor} dB. {describe(device)}")


if __name__ == "__main__":
    typer.run(main)
