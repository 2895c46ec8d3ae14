"""PSNR against dense on an embedded model, on prompts and seeds that calibration has not seen. It needs a GPU.

python -m benchmarks.sinksparse_quality MODEL BLOCK_SIZE > RESULTS.jsonl
"""

import json
from typing import Any

import numpy as np
import torch
import typer
from torch.nn.attention import sdpa_kernel

import sinksparse_plugin as sinksparse
from benchmarks.sinksparse_rivals import RunTimeTopK, WithVariance
from sinksparse_plugin.attention.handlers import Handler
from sinksparse_plugin.cli.evaluate import NOISE_FLOOR_BACKENDS
from sinksparse_plugin.cli.evaluation.metrics import psnr
from sinksparse_plugin.cli.pipeline import Generator
from sinksparse_plugin.cli.recipe import Recipe
from sinksparse_plugin.integrations.diffusers.processors import handled_by
from sparseattn_core.block_sparse.bits import pack_bits, unpack_bits
from sparseattn_core.devices import choose_device
from sparseattn_core.prompts import load_prompts

CURVE, TABLE = (0.1, 0.15, 0.2, 0.3, 0.5), (0.15, 0.3)
# Each adds one change to those before it, from `paper` to `default`, whose last change is the correction.
CHANGES = {
    "disjoint pooling": {"compensation": "disjoint"},
    "tiled order": {"order": "tiled"},
    "one threshold": {"threshold": "model"},
    "error scores": {"score": "error"},
    "phases of equal density": {"phase_weights": [1] * 5},
    "more on early steps": {"phase_weights": sinksparse.Settings.from_preset().phase_weights},
}


class Study:
    def __init__(self, model: str, block_size: int, prompts: str, first_seed: int) -> None:
        self.model, self.block_size, self.recipe = model, block_size, Recipe.load(model, "sinksparse")
        self.pipe = Generator(self.recipe, choose_device(None)).pipe
        self.calibration_set, self.test_set = (load_prompts(model), 0), (load_prompts(prompts), first_seed)
        self.dense = self.generate(*self.test_set)

    def generate(self, prompts: list[str], first_seed: int, output_type: str = "np") -> Any:
        noise = [torch.Generator().manual_seed(first_seed + n) for n in range(len(prompts))]
        keywords = self.recipe.generation.keywords()
        return self.pipe(list(prompts), generator=noise, output_type=output_type, return_dict=False, **keywords)[0]

    def calibrate(self, preset: str = "default", **settings: Any) -> sinksparse.Calibration:
        with sinksparse.Calibration(self.pipe, preset, block_size=self.block_size, **settings) as calibration:
            self.generate(*self.calibration_set, "latent")
        return calibration

    def record(self, method: str, density: float, outputs: np.ndarray, references: np.ndarray | None = None) -> None:
        scores = [psnr(*pair) for pair in zip(outputs, self.dense if references is None else references, strict=True)]
        row = {"model": self.model, "block_size": self.block_size, "method": method, "density": density}
        print(json.dumps(row | {"psnr": round(float(np.mean(scores)), 2)}), flush=True)

    def with_masks(self, masks: sinksparse.Masks, backend: Any = "triton") -> np.ndarray:
        with sinksparse.apply(self.pipe, masks, backend=backend, precision="16bit"):
            return self.generate(*self.test_set)

    def with_rival(self, handler: Handler) -> np.ndarray:
        with handled_by(self.pipe, lambda name: handler):
            return self.generate(*self.test_set)

    def sweep(self, method: str, calibration: sinksparse.Calibration, densities: tuple[float, ...]) -> None:
        for density in densities:
            self.record(method, density, self.with_masks(calibration.masks(density)))

    def weigh_layers(self, calibration: sinksparse.Calibration) -> None:
        """Scale each layer's scores by what its sparsity alone does to the calibration set's final latents."""
        masks, dense = calibration.masks(), self.generate(*self.calibration_set, "latent")
        kept = unpack_bits(masks.bits[0], masks.bits[0].shape[3])
        (statistics,) = calibration.observers["transformer"].by_grid.values()
        for layer in range(kept.shape[1]):
            only_this = kept | (torch.arange(kept.shape[1]) != layer).view(-1, 1, 1, 1)
            with sinksparse.apply(self.pipe, sinksparse.Masks(masks.header, [pack_bits(only_this)])):
                effect = (self.generate(*self.calibration_set, "latent") - dense).square().mean().item()
            dropped = sum(
                band.scores[layer][~own[layer]].sum() for band, own in zip(statistics.bands, kept, strict=True)
            )
            for band in statistics.bands:
                band.scores[layer] *= effect / dropped.clamp(min=1e-30)


@torch.no_grad()
def main(model: str, block_size: int) -> None:
    study = Study(model, block_size, f"{model}-test", first_seed=100)
    default, paper = study.calibrate(), study.calibrate("paper")
    study.sweep("default", default, CURVE)
    study.sweep("paper", paper, CURVE)
    for density in CURVE:
        study.record("run-time top-k", density, study.with_rival(RunTimeTopK(default.settings, density)))
    study.sweep("no compensation", study.calibrate("paper", compensation="none"), CURVE)

    with sdpa_kernel(NOISE_FLOOR_BACKENDS):
        study.record("dense on another back end", 1.0, study.generate(*study.test_set))
    for name, masks in (("default", default.masks()), ("paper", paper.masks())):
        study.record(f"{name}, Triton against PyTorch", 0.3, *(study.with_masks(masks, b) for b in ("triton", "torch")))

    settings: dict[str, Any] = {}
    for name, change in CHANGES.items():
        settings |= change
        study.sweep(name, study.calibrate("paper", **settings), TABLE)
    default = study.calibrate(correction=False)  # What follows can't have the correction, or was tried without it.
    for group_size in (block_size // 8, block_size // 2):
        study.sweep(
            f"uncorrected, {block_size // group_size} groups a block", study.calibrate(group_size=group_size), TABLE
        )
    for variance in ("coordinate", "group"):
        for density in TABLE:
            outputs = study.with_rival(WithVariance(default.masks(density), variance))
            study.record(f"uncorrected, a variance for each {variance}", density, outputs)
    study.weigh_layers(default)
    study.sweep("uncorrected, layers weighed", default, TABLE)


if __name__ == "__main__":
    typer.run(main)
