"""Scores from VBench itself, which pins libraries that this project can't share an environment with."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from sparseattn_core.errors import InputError
from sparseattn_core.paths import expanded

# Those that VBench documents for videos of one's own prompts, and the one that needs no download.
DIMENSIONS = (
    "temporal_flickering",
    "subject_consistency",
    "background_consistency",
    "motion_smoothness",
    "dynamic_degree",
    "aesthetic_quality",
    "imaging_quality",
)
# Through its Python class, because its command ignores a failure of the process that it starts.
_PROGRAM = """
import os, sys, vbench
videos, dimension, device, out = sys.argv[1:]
bench = vbench.VBench(device, os.path.join(os.path.dirname(vbench.__file__), "VBench_full_info.json"), out)
bench.evaluate(videos_path=videos, name="run", dimension_list=[dimension], mode="custom_input")
"""


def find_python(environment: Path, dimensions: list[str]) -> Path:
    if unknown := [name for name in dimensions if name not in DIMENSIONS]:
        raise InputError(
            f"VBench has no dimension {unknown[0]!r} for your own videos. Choose from: {', '.join(DIMENSIONS)}."
        )
    python = expanded(environment).absolute() / "bin" / "python"
    if not python.is_file():
        raise InputError(f"There is no environment {environment}. Run `make vbench`, or give yours as --vbench-env.")
    return python


def score(python: Path, videos: list[Path], dimension: str, device: str) -> dict[str, Any]:
    """`{"score": ...}` over all the videos, or `{"failed": why}`."""
    with tempfile.TemporaryDirectory() as out:
        folder = Path(out, "videos")  # It scores a whole folder, where an earlier run may have left more.
        folder.mkdir()
        for video in videos:
            shutil.copy(video, folder)
        command = [str(python), "-I", "-c", _PROGRAM, str(folder), dimension, device, out]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=out, check=False)
        results = Path(out) / "run_eval_results.json"
        if run.returncode or not results.exists():
            return {"failed": (run.stderr.strip().splitlines() or [f"exit status {run.returncode}, and no result"])[-1]}
        total = json.loads(results.read_text(encoding="utf-8"))[dimension][0]
    return {"score": total} if 0 <= total <= 1 else {"failed": f"it gave {total}"}
