"""Artifacts: one safetensors file, with a kind, a format version, a JSON header and checksums in its metadata."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import huggingface_hub
import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from sparseattn_core.errors import ArtifactError
from sparseattn_core.outputs import save_result
from sparseattn_core.paths import expanded
from sparseattn_core.schema import Schema

_HEADER_KEY = "__metadata__"  # Of the header's checksum. safetensors allows no tensor this name.


class Header(Schema):
    """A new format version may add only fields whose defaults give an older file its meaning."""

    kind: ClassVar[str]
    format_version: ClassVar[int]
    most_gibibytes: ClassVar[int] = 16
    is_private: ClassVar[bool] = False  # Whether only the file's owner may read it.


HeaderT = TypeVar("HeaderT", bound=Header)


def _tensor_checksum(tensor: Tensor) -> str:
    digest = xxhash.xxh3_64(f"{tensor.dtype} {list(tensor.shape)}".encode())
    digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _damaged(source: str | Path, problem: str) -> ArtifactError:
    return ArtifactError(f"{source} is damaged: {problem}. Copy it again, or remake it.")


class TensorFile:
    """An open artifact's tensors. Each is checked against its checksum as it is read, if the file has checksums."""

    def __init__(self, source: str | Path, file: Any, checksums: dict[str, Any] | None) -> None:
        self._source, self._file, self._checksums = source, file, checksums
        self.names = set(file.keys())

    def shape(self, name: str) -> list[int] | None:
        return self._file.get_slice(name).get_shape() if name in self.names else None

    def dtype(self, name: str) -> torch.dtype:
        return self._file.get_slice(name)[:0].dtype

    def read(self, name: str) -> Tensor:
        """It maps the file, so copy it before the file can change."""
        tensor = self._file.get_tensor(name)
        if self._checksums is not None and _tensor_checksum(tensor) != self._checksums.get(name):
            raise _damaged(self._source, f"{name} does not match its checksum")
        return tensor


def save_artifact(path: str | Path, header: Header, tensors: dict[str, Tensor], overwrite: bool) -> None:
    """Write the file whole. If that fails, the work is kept in a temporary folder, which the error names."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = header.model_dump_json()
    checksums = {name: _tensor_checksum(tensor) for name, tensor in tensors.items()}
    metadata = {
        "kind": header.kind,
        "format_version": str(header.format_version),
        "header": text,
        "checksums": json.dumps(checksums | {_HEADER_KEY: xxhash.xxh3_64_hexdigest(text.encode())}),
    }

    def write(draft: Path) -> None:
        try:
            safetensors.torch.save_file(tensors, draft, metadata)
        except safetensors.SafetensorError as error:  # As it reports a full disk.
            raise OSError(str(error)) from None

    save_result(Path(path), write, overwrite, header.is_private)


def load_artifact(source: str | Path, header_type: type[HeaderT]) -> tuple[HeaderT, dict[str, Tensor]]:
    """Read a local file, or an `hf://` one. The caller checks the tensors against the header."""
    with open_artifact(source, header_type) as (header, file):
        return header, {name: file.read(name).clone() for name in file.names}


def load_header(source: str | Path, header_type: type[HeaderT]) -> HeaderT:
    with open_artifact(source, header_type) as (header, _):
        return header


def artifact_kind(source: str | Path) -> str | None:
    with _open_file(source, _local_file(source)) as file:
        return (file.metadata() or {}).get("kind")


@contextmanager
def open_artifact(source: str | Path, header_type: type[HeaderT]) -> Iterator[tuple[HeaderT, TensorFile]]:
    """The header and the open file, for reading one tensor at a time."""
    with _open_file(source, path := _local_file(source)) as file:
        metadata = file.metadata() or {}
        if metadata.get("kind") != header_type.kind:
            found = metadata.get("kind", "something else, perhaps model weights")
            raise ArtifactError(f"{source} is not a file of {header_type.kind}: it holds {found}.")
        if (version := metadata.get("format_version")) not in [str(n + 1) for n in range(header_type.format_version)]:
            raise ArtifactError(
                f"{source} has format version {version}, and this release reads up to version "
                f"{header_type.format_version}. Install a newer release from the project's repository."
            )
        if path.stat().st_size > header_type.most_gibibytes * 2**30:
            raise ArtifactError(f"{source} is over the limit of {header_type.most_gibibytes} GiB for its kind.")
        text, checksums = metadata.get("header", ""), None
        if "checksums" in metadata or version != "1":  # Version 1 need not have them.
            checksums = _parse_object(metadata.get("checksums", ""), source, "checksums")
            if checksums.pop(_HEADER_KEY, None) != xxhash.xxh3_64_hexdigest(text.encode()):
                raise _damaged(source, "its header does not match its checksum")
            if checksums.keys() != set(file.keys()):
                raise _damaged(source, "it has other tensors than it has checksums for")
        header = header_type.parse(_parse_object(text, source, "header"), f"{source} is damaged", ArtifactError)
        yield header, TensorFile(source, file, checksums)


def _parse_object(text: str, source: str | Path, name: str) -> dict[str, Any]:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise _damaged(source, f"its metadata has no JSON object for the {name}")
    return values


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
    if str(source).startswith("hf://"):
        try:
            uri = huggingface_hub.parse_hf_uri(str(source))
            if uri.is_bucket or not uri.path_in_repo:
                raise ValueError("name a file in a repository, as in hf://owner/repo/file.")
            return Path(
                huggingface_hub.hf_hub_download(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision)
            )
        except (OSError, ValueError) as error:
            raise ArtifactError(f"Can't fetch {source}: {' '.join(str(error).split())}") from None
    path = expanded(str(source))
    if not os.path.isfile(path):
        raise ArtifactError(f"There is no file {source}. Give a path, or hf://owner/repo/file for one on the Hub.")
    return path
