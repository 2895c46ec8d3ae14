"""A calibration's statistics as a file, to resume from or to choose another density. See docs/formats.md."""

import math
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, field_serializer

from sinksparse_plugin.attention.call import Grid
from sinksparse_plugin.calibration.statistics import Band
from sinksparse_plugin.masks.header import Provenance
from sinksparse_plugin.settings import Settings
from sparseattn_core.artifacts import Header, load_artifact, save_artifact
from sparseattn_core.block_sparse.blocks import count_blocks
from sparseattn_core.errors import ArtifactError, MismatchError
from sparseattn_core.fingerprint import Fingerprint
from sparseattn_core.schema import Schema

Bands = dict[tuple[str, Grid], list[Band]]  # By transformer and grid.


class _BandRecord(Schema):
    transformer: str
    grid: tuple[PositiveInt, PositiveInt, PositiveInt]
    levels: Annotated[list[float], Field(min_length=1)]
    calls: list[NonNegativeInt]


class StatisticsHeader(Header):
    kind = "statistics"
    format_version = 1
    most_gibibytes = 256

    settings: Settings
    provenance: Provenance
    fingerprints: dict[str, Fingerprint]
    bands: list[_BandRecord]

    @field_serializer("settings")
    def _only_observed(self, settings: Settings) -> dict[str, Any]:
        return settings.observed()


def save_bands(
    path: str | Path,
    bands: Bands,
    settings: Settings,
    provenance: Provenance,
    fingerprints: dict[str, Fingerprint],
    overwrite: bool,
) -> None:
    flat = [(name, grid, band) for (name, grid), own in bands.items() for band in own]
    records = [
        _BandRecord(transformer=name, grid=grid, levels=sorted(b.levels), calls=b.calls) for name, grid, b in flat
    ]
    header = StatisticsHeader(settings=settings, provenance=provenance, fingerprints=fingerprints, bands=records)
    save_artifact(path, header, {f"scores.{n}": band.scores for n, (_, _, band) in enumerate(flat)}, overwrite)


def load_bands(source: str | Path, settings: Settings, fingerprints: dict[str, Fingerprint]) -> Bands:
    header, tensors = load_artifact(source, StatisticsHeader)
    if header.settings.observed() != settings.observed():
        raise MismatchError(f"{source} was gathered with other settings: {header.settings}. Use those, or start anew.")
    if header.fingerprints.keys() != fingerprints.keys():
        raise MismatchError(f"{source} was gathered on a pipeline with other transformers. Start anew.")
    for name, fingerprint in fingerprints.items():
        header.fingerprints[name].require_same(fingerprint, str(source), "Start anew.")
    bands: Bands = {}
    for n, record in enumerate(header.bands):
        architecture = fingerprints[record.transformer].architecture if record.transformer in fingerprints else {}
        blocks, scores = count_blocks(math.prod(record.grid), settings.block_size), tensors.get(f"scores.{n}")
        shape = [*map(architecture.get, ("layers", "heads")), blocks, blocks]
        is_whole = scores is not None and list(scores.shape) == shape and len(record.calls) == len(scores)
        if (
            scores is None
            or not is_whole
            or scores.dtype != torch.float32
            or not 0 <= scores.min() <= scores.max() < math.inf
        ):
            raise ArtifactError(f"{source} is damaged: it has no sound scores.{n} of shape {shape}. Start anew.")
        bands.setdefault((record.transformer, record.grid), []).append(Band(set(record.levels), scores, record.calls))
    return bands
