"""Observing dense generations, and choosing masks from what was seen."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from sinksparse_plugin.attention.call import format_grid
from sinksparse_plugin.calibration.choice import choose_masks, density_to_keep
from sinksparse_plugin.calibration.statistics_file import Bands, load_bands, save_bands
from sinksparse_plugin.integrations.diffusers.adapters import adapted_transformers
from sinksparse_plugin.integrations.diffusers.eager import eager
from sinksparse_plugin.integrations.diffusers.observer import BlockObserver
from sinksparse_plugin.integrations.diffusers.processors import handled_by
from sinksparse_plugin.masks.calibrated import Masks
from sinksparse_plugin.masks.header import MasksHeader, Provenance
from sinksparse_plugin.settings import Settings
from sparseattn_core.backends import Backend, require_backend
from sparseattn_core.errors import InputError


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
        self.observers = {
            name: BlockObserver(name, *pair, self.settings, backend) for name, pair in transformers.items()
        }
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
        density = density_to_keep(density, tau)
        sets, bits = choose_masks(self._bands(), self.settings, density, tau)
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
