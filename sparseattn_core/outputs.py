"""Output files that are written whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparseattn_core.errors import InputError
from sparseattn_core.paths import expanded

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def require_suffix(path: Path, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"The name of the output, {path}, must end in one of: {', '.join(suffixes)}.")


def prepare_output(path: Path, overwrite: bool, *inputs: str | Path) -> None:
    """Make the folder and prove that the file can be written, so that long work isn't done in vain."""
    path = expanded(path)
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file.")
        if path.resolve() in (expanded(own).resolve() for own in inputs):
            raise InputError(f"{path} is an input too, and would be lost. Choose another name.")
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists. Choose another name, or pass --force (overwrite=True in Python).")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}. Choose another folder.") from None


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A draft path that takes the place of `path` once the block has finished without an error."""
    path = expanded(path)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as folder:
        draft = Path(folder) / path.name
        draft.touch()
        usual_mode = draft.stat().st_mode
        yield draft
        draft.chmod(usual_mode)  # safetensors makes files that only their owner can read.
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
