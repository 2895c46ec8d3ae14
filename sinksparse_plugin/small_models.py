"""The trained models that ship inside the package."""

from pathlib import Path

from sparseattn_core.errors import InputError

SMALL_MODELS = {folder.name: folder for folder in sorted((Path(__file__).parent / "models").glob("small-*"))}


def small_model_path(name: str) -> Path:
    """The folder of an embedded model, for diffusers' `from_pretrained`."""
    if name not in SMALL_MODELS:
        raise InputError(f"There is no embedded model {name!r}. Choose from: {', '.join(SMALL_MODELS)}.")
    return SMALL_MODELS[name]
