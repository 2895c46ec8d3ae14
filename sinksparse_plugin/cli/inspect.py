"""`sinksparse inspect`."""

import json
from pathlib import Path

from sinksparse_plugin.attention.call import format_grid
from sinksparse_plugin.cli.evaluation.plots import plot_masks
from sinksparse_plugin.masks.calibrated import Masks
from sparseattn_core.cli import print_records, say
from sparseattn_core.errors import InputError
from sparseattn_core.outputs import PLOT_SUFFIXES, prepare_output, require_suffix, whole_file


def print_masks(masks: Masks, as_json: bool) -> None:
    header = masks.header
    if as_json:
        values = header.model_dump(mode="json", exclude={"fingerprints"})
        for n, mask_set in enumerate(values["sets"]):
            mask_set["density_by_phase_layer_and_head"] = masks.head_densities(n).tolist()
        say(json.dumps({"density": masks.density, **values}, indent=2))
        return
    say(f"Density {masks.density:.3f}")
    added = (("Added from", addition.provenance) for addition in header.additions)
    for title, record in (("Settings", header.settings), ("Calibrated on", header.provenance), *added):
        rows = [(key, "\n".join(value) if key == "prompts" else str(value)) for key, value in record if value]
        print_records(title, ({"key": key, "value": value} for key, value in rows))
    for n, mask_set in enumerate(header.sets):
        phases = enumerate(zip(mask_set.phases, masks.head_densities(n), strict=True))
        print_records(
            f"Set {n}: {mask_set.transformer} at {format_grid(mask_set.grid)}",
            (
                {
                    "phase": str(place),
                    "noise level": f"{phase.highest_noise:.2f} to {phase.lowest_noise:.2f}",
                    "calls seen": str(phase.calls),
                    "density": f"{densities.mean():.3f}",
                    "layers": f"{densities.mean(1).min():.2f} to {densities.mean(1).max():.2f}",
                }
                for place, (phase, densities) in phases
            ),
        )
    say(header.validation or "These masks have not been checked against dense. `sinksparse evaluate` does that.")
    for addition in header.additions:
        say(f"Added: {addition.validation or 'not checked.'}")


def save_plot(masks: Masks, path: Path, mask_set: int, phase: int, layer: int, head: int, force: bool) -> None:
    require_suffix(path, PLOT_SUFFIXES)
    counts = len(masks.bits), *masks.bits[min(mask_set, len(masks.bits) - 1)].shape[:3]
    for name, place, count in zip(
        ("set", "phase", "layer", "head"), (mask_set, phase, layer, head), counts, strict=True
    ):
        if place >= count:
            raise InputError(f"--{name} must be from 0 to {count - 1}, not {place}.")
    prepare_output(path, force)
    with whole_file(path) as draft:
        plot_masks(masks, mask_set, phase, layer, head).savefig(draft)
