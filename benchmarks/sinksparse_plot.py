"""The plot of PSNR against density, and the table of changes, from the results of sinksparse_quality.py.

python -m benchmarks.sinksparse_plot RESULTS.jsonl docs/psnr.png
"""

import json
from pathlib import Path

import typer
from matplotlib.figure import Figure

from benchmarks.sinksparse_quality import CURVE, TABLE

_CURVES = ("default", "run-time top-k", "paper", "no compensation")


def main(results: Path, picture: Path) -> None:
    rows = [json.loads(line) for line in results.read_text().splitlines()]
    psnr = {(row["model"], row["block_size"], row["method"], row["density"]): row["psnr"] for row in rows}
    studies = sorted({key[:2] for key in psnr})
    figure = Figure(figsize=(3.2 * len(studies), 3.6), layout="constrained")
    for axes, study in zip(figure.subplots(1, len(studies), sharey=True, squeeze=False)[0], studies, strict=True):
        for method in _CURVES:
            axes.plot(CURVE, [psnr.get((*study, method, density)) for density in CURVE], marker="o", label=method)
        axes.set(title="{}, blocks of {}".format(*study), xlabel="density")
        axes.grid(alpha=0.3)
    figure.supylabel("PSNR against dense, dB", fontsize="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(_CURVES), frameon=False)
    figure.savefig(picture, dpi=90)

    print("| dB at density {} / {} |".format(*TABLE), *("{}, {} |".format(*study) for study in studies))
    for method in dict.fromkeys(key[2] for key in psnr):
        cells = ([psnr.get((*study, method, density)) for density in TABLE] for study in studies)
        print(f"| {method} |", *(" / ".join(f"{value:.1f}" for value in cell if value) + " |" for cell in cells))


if __name__ == "__main__":
    typer.run(main)
