"""Observing dense generations, and choosing masks from what was seen."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from sinksparse_plugin.adapters import adapted_transformers
from sinksparse_plugin.adapters.base import Grid, format_grid
from sinksparse_plugin.eager import eager
from sinksparse_plugin.kernels.bits import pack_bits
from sinksparse_plugin.masks import Masks, MaskSet, MasksHeader, Phase, Provenance
from sinksparse_plugin.observer import Observer
from sinksparse_plugin.ops.selection import best_blocks, covering_mask, covering_mask_at_density
from sinksparse_plugin.phases import phase_densities, phases_of
from sinksparse_plugin.processors import handled_by
from sinksparse_plugin.settings import Settings
from sinksparse_plugin.statistics import Band
from sinksparse_plugin.statistics_file import Bands, load_bands, save_bands
from sparseattn_core.backends import Backend, require_backend
from sparseattn_core.errors import InputError
from sparseattn_core.schema import require_share

DEFAULT_DENSITY = 0.3


def _check_sparsity(density: float | None, tau: float | None) -> None:
    if density is not None and tau is not None:
        raise InputError("Give density or tau, not both.")
    for name, value in (("density", density), ("tau", tau)):
        if value is not None:
            require_share(name, value)


class Calibration:
    """Observes whatever runs inside its `with` block. The output stays dense, bit for bit.

    Args:
        target: A Wan or Z-Image pipeline, or its bare transformer.
        preset: "default" or "paper".
        overrides: Single settings: see `Settings`.
    """

    def __init__(self, target: Any, preset: str = "default", *, backend: Backend = "auto", **overrides: Any) -> None:
        require_backend(backend)
        self.settings = Settings.from_preset(preset, **overrides)
        self._target = target
        transformers = adapted_transformers(target)
        self.fingerprints = {name: adapter.fingerprint(model) for name, (model, adapter) in transformers.items()}
        self.observers = {name: Observer(name, *pair, self.settings, backend) for name, pair in transformers.items()}
        self._entries: list[ExitStack] = []

    def __enter__(self) -> Self:
        self._entries.append(undo := ExitStack())
        undo.enter_context(eager())
        undo.enter_context(handled_by(self._target, self.observers.__getitem__))
        for observer in self.observers.values():
            observer.watch_blocks(undo)
        return self

    def __exit__(self, *exception: object) -> None:
        self._entries.pop().close()

    def masks(
        self, density: float | None = None, tau: float | None = None, *, provenance: Provenance | None = None
    ) -> Masks:
        """Masks for every grid seen so far, that keep `density` of the blocks or cover `tau` of their scores."""
        _check_sparsity(density, tau)
        if density is None and tau is None:
            density = DEFAULT_DENSITY
        sets, bits = [], []
        for (name, grid), bands in self._bands().items():
            densities = self._densities(grid, density) if density else {}
            is_phased = len(self.settings.phase_weights) > 1
            phases = phases_of(bands) if is_phased else [Phase(calls=max(bands[0].calls))]
            sets.append(MaskSet(transformer=name, grid=grid, phases=phases))
            bits.append(torch.stack([self._choose_blocks(band.scores, densities.get(band), tau) for band in bands]))
        provenance = provenance or Provenance(model=str(self._target.config.get("_name_or_path", "")))
        header = MasksHeader(
            settings=self.settings,
            provenance=provenance.model_copy(update={"density": density, "tau": tau}),
            fingerprints=self.fingerprints,
            sets=sets,
        )
        return Masks(header, bits)

    def save_statistics(
        self, path: str | Path, overwrite: bool = False, *, provenance: Provenance | None = None
    ) -> None:
        """Write all that has been seen, for `load_statistics`."""
        save_bands(path, self._bands(), self.settings, provenance or Provenance(), self.fingerprints, overwrite)

    def load_statistics(self, source: str | Path) -> None:
        """Go on from a file, in place of what has been seen so far. It must be of this model and these settings."""
        loaded = load_bands(source, self.settings, self.fingerprints)
        for observer in self.observers.values():
            observer.by_grid.clear()
        for (name, grid), bands in loaded.items():
            self.observers[name].statistics_at(grid).bands = bands

    def add_statistics(self, source: str | Path) -> None:
        """Add another process's file, of the same grids and schedule, to what has been seen."""
        for (name, grid), bands in load_bands(source, self.settings, self.fingerprints).items():
            self.observers[name].statistics_at(grid).absorb(bands)

    def _bands(self) -> Bands:
        """A band that some layer missed, as in an interrupted call, is left out."""
        found = {}
        for name, observer in self.observers.items():
            for grid, statistics in observer.by_grid.items():
                found[name, grid] = [band for band in statistics.bands if all(band.calls)]
                if not found[name, grid]:
                    raise InputError(
                        f"Not every layer of {name} ran at the token grid {format_grid(grid)}. "
                        "Let a whole call finish inside the `with` block."
                    )
        if not found:
            reasons = "; ".join(reason for observer in self.observers.values() for reason in observer.skipped)
            raise InputError(f"Calibration has seen nothing: {reasons or 'run the model inside its `with` block'}.")
        return found

    def _densities(self, grid: Grid, density: float) -> dict[Band, float]:
        """A generation runs through the bands of all the pipeline's transformers, from the noisiest down."""
        bands = [band for (_, own_grid), own in self._bands().items() if own_grid == grid for band in own]
        bands.sort(key=lambda band: -max(band.levels))
        calls, diagonal = [sum(band.calls) for band in bands], 1 / bands[0].scores.shape[-1]
        return dict(zip(bands, phase_densities(calls, self.settings.phase_weights, density, diagonal), strict=True))

    def _choose_blocks(self, scores: Tensor, density: float | None, tau: float | None) -> Tensor:
        layers: Iterable[Tensor]
        if self.settings.threshold == "model":
            layers = best_blocks(scores, density, tau)
        elif density:
            layers = covering_mask_at_density(scores, density)
        else:
            layers = (covering_mask(layer, tau or 1.0) for layer in scores)
        return torch.stack([pack_bits(layer) for layer in layers])
