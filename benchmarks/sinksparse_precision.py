"""What 8 bits cost in PSNR on an embedded model, over many sets of seeds, since six outputs are noisy.

python -m benchmarks.sinksparse_precision MODEL [--density 0.15] [--sets 12] [--masks] [--fp8-linear]

Each row has its mean, and the mean and the standard error of its difference from the first row.
"""

import copy
import json
from collections import defaultdict
from statistics import mean, stdev
from typing import Any

import torch
import typer

import sinksparse_plugin as sinksparse
from benchmarks.sinksparse_quality import Study
from sinksparse_plugin.cli.evaluation.metrics import psnr
from sinksparse_plugin.integrations.diffusers.fp8_linear import quantise_linears

ROUNDINGS: dict[str, dict[str, Any]] = {
    "16 bits": {"precision": "16bit"},
    "int8 QK": {"int8_qk": True},
    "int8 QK, FP8 PV": {"precision": "8bit"},
}


@torch.no_grad()
def main(model: str, density: float = 0.15, sets: int = 12, masks: bool = False, fp8_linear: bool = False) -> None:
    study, scores = Study(model, 128, f"{model}-test", first_seed=100), defaultdict(list)
    method = {"masks": study.calibrate().masks(density)} if masks else {"density": density}
    stock = quantised = study.pipe.transformer
    if fp8_linear:
        quantise_linears(quantised := copy.deepcopy(stock))

    def generate(first_seed: int, transformer: Any, rounding: str | None = None) -> Any:
        study.pipe.transformer = transformer
        if rounding is None:
            return study.generate(study.test_set[0], first_seed)
        with sinksparse.apply(study.pipe, **method, **ROUNDINGS[rounding]):
            return study.generate(study.test_set[0], first_seed)

    for seed in range(100, 100 * (sets + 1), 100):
        dense = generate(seed, stock)
        if fp8_linear:
            rounded, both = generate(seed, quantised), generate(seed, quantised, "int8 QK")
            pairs = {"FP8 dense": (rounded, dense), "FP8 sparse": (both, dense), "against FP8 dense": (both, rounded)}
        else:
            pairs = {name: (generate(seed, stock, name), dense) for name in ROUNDINGS}
        for name, pair in pairs.items():
            scores[name].append(mean(map(psnr, *pair)))
    for name, of_sets in scores.items():
        gaps = [x - y for x, y in zip(of_sets, next(iter(scores.values())), strict=True)]
        figures = {"psnr": mean(of_sets), "lowest": min(of_sets), "first set": of_sets[0], "difference": mean(gaps)}
        figures["standard error"] = stdev(gaps) / sets**0.5
        print(json.dumps({"model": model, "method": name} | {key: round(x, 2) for key, x in figures.items()}))


if __name__ == "__main__":
    typer.run(main)
