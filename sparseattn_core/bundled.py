"""Recipes, prompt sets and artifacts that ship with the project and are found by name."""

import os
from pathlib import Path

from sparseattn_core.errors import InputError
from sparseattn_core.paths import expanded


def bundled_folder(name: str) -> Path:
    """`configs` or `calibration_masks`: inside this package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def find_file(name_or_path: str | Path, folder: Path, suffix: str) -> Path:
    """The user's file if there is one at that path, or else the bundled file of that name."""
    path = expanded(name_or_path)
    if os.path.exists(path) and not path.is_dir():
        return path
    bundled = {file.stem: file for file in sorted(folder.glob(f"*{suffix}"))}
    if str(name_or_path) not in bundled:
        raise InputError(f"There is no file {name_or_path}. Give a path, or one of: {', '.join(bundled)}.")
    return bundled[str(name_or_path)]
