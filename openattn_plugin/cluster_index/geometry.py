"""The static query geometry and its file. docs/formats.md describes the format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from pydantic import PositiveInt
from torch import Tensor

from sparseattn_core.artifacts import Header, load_artifact, save_artifact
from sparseattn_core.errors import ArtifactError
from sparseattn_core.fingerprint import Fingerprint


class GeometryHeader(Header):
    kind = "geometry"
    format_version = 1
    most_gibibytes = 8

    fingerprint: Fingerprint
    model: str
    prompt_set: str
    prompts: PositiveInt
    tokens: PositiveInt


@dataclass(frozen=True)
class Geometry:
    """The second moment of each head's queries before RoPE, so that it holds at any length."""

    header: GeometryHeader
    moments: Tensor  # float32 (layers, heads, head dim, head dim)
    source: str = "The geometry"

    def __post_init__(self) -> None:
        shape = [*map(self.header.fingerprint.architecture.get, ("layers", "heads", "head size", "head size"))]
        if (
            self.moments.dtype != torch.float32
            or list(self.moments.shape) != shape
            or not self.moments.isfinite().all()
        ):
            raise ArtifactError(f"{self.source} is damaged: it has no finite float32 moments {shape}. Calibrate again.")

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        save_artifact(path, self.header, {"moments": self.moments}, overwrite)

    @classmethod
    def load(cls, source: str | Path) -> Self:
        """Read a local file, or `hf://owner/repo/file` from the Hugging Face Hub."""
        header, tensors = load_artifact(source, GeometryHeader)
        return cls(header, tensors.get("moments", torch.empty(0)), str(source))
