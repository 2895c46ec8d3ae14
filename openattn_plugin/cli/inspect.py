"""`openattn inspect`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from openattn_plugin.cli.evaluation.plots import plot_cluster_sizes, plot_geometry
from openattn_plugin.cluster_index.geometry import Geometry, GeometryHeader
from openattn_plugin.kv_cache.index_file import read_cluster_sizes, read_header
from sparseattn_core.artifacts import artifact_kind
from sparseattn_core.cli import print_records, progress_bars, say
from sparseattn_core.errors import InputError
from sparseattn_core.outputs import PLOT_SUFFIXES, prepare_output, require_suffix, whole_file

Description = tuple[dict[str, Any], Callable[[], Figure] | None]  # What a file holds, and its picture if it has one.


def _describe_geometry(source: str) -> Description:
    geometry = Geometry.load(source)
    values = geometry.header.model_dump(exclude={"fingerprint"}) | geometry.header.fingerprint.architecture
    return {"kind": "geometry", **values}, lambda: plot_geometry(geometry.moments)


def _describe_index(source: str) -> Description:
    header = read_header(source)
    values = {"kind": "index", **header.model_dump(include={"model", "sequences", "tokens", "document_tokens"})}
    values |= header.fingerprint.architecture
    if not (header.settings and header.layouts):
        return values | {"clusters": "none: the document was too short for its budget, or that was 1"}, None
    budgets, clusters = zip(*((layout.millionths / 1e6, layout.num_clusters) for layout in header.layouts), strict=True)

    def draw() -> Figure:
        with progress_bars(transient=True) as bars:
            return plot_cluster_sizes(
                list(bars.track(read_cluster_sizes(source), values["layers"], description="Layers"))
            )

    return values | header.settings.in_use() | {"budget": budgets, "clusters": clusters}, draw


def _cell(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def run_inspection(source: str, plot: Path | None, force: bool, as_json: bool) -> None:
    if plot is not None:
        require_suffix(plot, PLOT_SUFFIXES)
        prepare_output(plot, force)
    values, draw = (_describe_geometry if artifact_kind(source) == GeometryHeader.kind else _describe_index)(source)
    if plot is not None:
        if draw is None:
            raise InputError(f"{source} has no clusters to plot. Index a longer document, or raise the budget.")
        with whole_file(plot) as draft:
            draw().savefig(draft)
    if as_json:
        say(json.dumps(values, indent=2))
    else:
        print_records(source, ({"key": key, "value": _cell(value)} for key, value in values.items()))
