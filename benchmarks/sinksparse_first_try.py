"""What masks from fewer generations lose, on an embedded model, and the attention error that `apply` checks them by.

python -m benchmarks.sinksparse_first_try MODEL
"""

import json
from statistics import mean

import torch
import typer

import sinksparse_plugin as sinksparse
from benchmarks.sinksparse_quality import Study
from sinksparse_plugin.attention.options import Options
from sinksparse_plugin.automatic.checking import Checker
from sinksparse_plugin.cli.evaluation.metrics import psnr
from sinksparse_plugin.integrations.diffusers.processors import handled_by


def attention_error(study: Study, masks: sinksparse.Masks) -> float:
    errors: list[float] = []
    with handled_by(study.pipe, lambda name: Checker(study.pipe, name, masks, Options(), errors)):
        study.generate(study.test_set[0][:1], study.test_set[1], "latent")
    return mean(errors)


@torch.no_grad()
def main(model: str, block_size: int = 128) -> None:
    study, candidates = Study(model, block_size, f"{model}-test", first_seed=100), {}
    calibration = sinksparse.Calibration(study.pipe, block_size=block_size)
    for seed, prompt in enumerate(study.calibration_set[0][:4]):
        with calibration:
            study.generate([prompt], seed, "latent")
        candidates[f"{seed + 1} observed"] = calibration.masks()
    with sinksparse.Calibration(study.pipe, block_size=block_size) as other:
        study.generate([prompt], seed, "latent")
    candidates["1 other observed"] = other.masks()
    for name, masks in candidates.items():
        scores = map(psnr, study.with_masks(masks, "auto"), study.dense)
        print(json.dumps({"masks": name, "psnr": mean(scores), "error": attention_error(study, masks)}), flush=True)
    for density in (0.1, 0.01):
        print(json.dumps({"density": density, "error": attention_error(study, other.masks(density))}), flush=True)


if __name__ == "__main__":
    typer.run(main)
