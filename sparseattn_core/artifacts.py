"""Artifacts: one safetensors file, with a kind, a format version and a JSON header in its metadata."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import huggingface_hub
import safetensors
import safetensors.torch
from torch import Tensor

from sparseattn_core.errors import ArtifactError, InputError
from sparseattn_core.outputs import prepare_output, whole_file
from sparseattn_core.paths import expanded
from sparseattn_core.schema import Schema

_HUB_FILE = re.compile(r"hf://(?P<repo_id>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<filename>.+)")


class Header(Schema):
    kind: ClassVar[str]
    format_version: ClassVar[int]
    most_gibibytes: ClassVar[int] = 16


HeaderT = TypeVar("HeaderT", bound=Header)


def save_artifact(path: str | Path, header: Header, tensors: dict[str, Tensor], overwrite: bool) -> None:
    """Write the file whole. If that fails, the work is kept in a temporary folder, which the error names."""
    path = Path(path)
    metadata = {"kind": header.kind, "format_version": str(header.format_version), "header": header.model_dump_json()}
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    try:
        prepare_output(path, overwrite)
        with whole_file(path) as draft:
            safetensors.torch.save_file(tensors, draft, metadata)
    except (InputError, OSError, safetensors.SafetensorError) as error:
        cause = str(error) if isinstance(error, InputError) else f"Can't write {path}: {error}."
        try:
            kept = Path(tempfile.mkdtemp(prefix="sparseattn-")) / f"{header.kind}.safetensors"
            safetensors.torch.save_file(tensors, kept, metadata)
        except (OSError, safetensors.SafetensorError):
            raise ArtifactError(f"{cause} The temporary folder had no room for a copy either.") from None
        raise ArtifactError(f"{cause} The result is kept in {kept}") from None


def load_artifact(source: str | Path, header_type: type[HeaderT]) -> tuple[HeaderT, dict[str, Tensor]]:
    """Read a local file, or `hf://owner/repo[@revision]/file`. The caller checks the tensors against the header."""
    with open_artifact(source, header_type) as (header, file):
        # Copies, so that the result doesn't change or vanish with the mapped file.
        return header, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def load_header(source: str | Path, header_type: type[HeaderT]) -> HeaderT:
    with open_artifact(source, header_type) as (header, _):
        return header


def artifact_kind(source: str | Path) -> str | None:
    with _open_file(source, _local_file(source)) as file:
        return (file.metadata() or {}).get("kind")


@contextmanager
def open_artifact(source: str | Path, header_type: type[HeaderT]) -> Iterator[tuple[HeaderT, Any]]:
    """The header and the open safetensors file, for reading one tensor at a time."""
    with _open_file(source, path := _local_file(source)) as file:
        metadata = file.metadata() or {}
        if metadata.get("kind") != header_type.kind:
            found = metadata.get("kind", "something else, perhaps model weights")
            raise ArtifactError(f"{source} is not a file of {header_type.kind}: it holds {found}.")
        if (version := metadata.get("format_version")) != str(header_type.format_version):
            raise ArtifactError(
                f"{source} has format version {version}, and this release reads version "
                f"{header_type.format_version}. Upgrade sinksparse-openattn."
            )
        if path.stat().st_size > header_type.most_gibibytes * 2**30:
            raise ArtifactError(f"{source} is over the limit of {header_type.most_gibibytes} GiB for its kind.")
        try:
            values = json.loads(metadata.get("header", ""))
        except (ValueError, RecursionError):
            raise ArtifactError(f"{source} is damaged: its header is not JSON. Copy it again, or remake it.") from None
        yield header_type.parse(values, f"{source} is damaged", ArtifactError), file


@contextmanager
def _open_file(source: str | Path, path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except OSError as error:
        raise ArtifactError(f"Can't read {source}: {error}.") from None
    except safetensors.SafetensorError as error:
        with path.open("rb") as raw:
            if raw.read(64).startswith(b"version https://git-lfs"):
                raise ArtifactError(f"{source} is a Git LFS pointer. Run `git lfs pull` to fetch the file.") from None
        raise ArtifactError(f"{source} is truncated or damaged ({error}). Copy it again, or remake it.") from None


def _local_file(source: str | Path) -> Path:
    if hub_file := _HUB_FILE.fullmatch(str(source)):
        try:
            repo_id, revision, filename = hub_file.groups()
            return Path(huggingface_hub.hf_hub_download(repo_id, filename, revision=revision))
        except (OSError, ValueError) as error:
            raise ArtifactError(f"Can't fetch {source}: {' '.join(str(error).split())}") from None
    path = expanded(str(source))
    if not os.path.isfile(path):
        raise ArtifactError(f"There is no file {source}. Give a path, or hf://owner/repo/file for one on the Hub.")
    return path
