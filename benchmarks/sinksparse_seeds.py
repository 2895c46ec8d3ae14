"""PSNR of `apply(pipe, density=0.15)` on an embedded model over several sets of seeds, since six outputs are noisy.

python -m benchmarks.sinksparse_seeds MODEL [--sets 5]
"""

import torch
import typer

import sinksparse_plugin as sinksparse
from benchmarks.sinksparse_quality import Study


@torch.no_grad()
def main(model: str, sets: int = 5) -> None:
    for first_seed in range(100, 100 * (sets + 1), 100):
        study = Study(model, 128, f"{model}-test", first_seed)
        with sinksparse.apply(study.pipe, density=0.15):
            study.record(f"seeds from {first_seed}", 0.15, study.generate(*study.test_set))


if __name__ == "__main__":
    typer.run(main)
