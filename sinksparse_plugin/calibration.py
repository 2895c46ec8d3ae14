"""Observing dense generations, and choosing masks from what was seen."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from sinksparse_plugin.adapters import adapted_transformers
from sinksparse_plugin.adapters.base import Grid, format_grid
from sinksparse_plugin.masks import Masks, MaskSet, MasksHeader, Phase, Provenance
from sinksparse_plugin.ops.bits import pack_bits
from sinksparse_plugin.ops.mass import block_mass
from sinksparse_plugin.ops.selection import covering_mask, covering_mask_at_density
from sinksparse_plugin.processors import Handler, LayerInput, Swap, make_processors
from sinksparse_plugin.settings import Settings
from sparseattn_core.backends import Backend, require_backend
from sparseattn_core.errors import InputError
from sparseattn_core.schema import require_share

DEFAULT_DENSITY = 0.3


def check_sparsity(density: float | None, tau: float | None) -> None:
    if density is not None and tau is not None:
        raise InputError("Give density or tau, not both.")
    for name, value in (("density", density), ("tau", tau)):
        if value is not None:
            require_share(name, value)


@dataclass
class _Statistics:
    mass: Tensor  # Summed over the observations, on the host: (layers, heads, blocks, blocks).
    calls: list[int]  # For each layer.


class _Observer(Handler):
    def __init__(self, name: str, layers: int, settings: Settings, backend: Backend) -> None:
        self.name = name
        self.by_grid: dict[Grid, _Statistics] = {}
        self.skipped: Counter[str] = Counter()
        self._layers = layers
        self._settings = settings
        self._backend = backend

    def note_dense(self, reason: str) -> None:
        self.skipped[reason] += 1

    def attend(self, layer: int, inputs: LayerInput) -> None:
        with torch.no_grad():
            q, k, _ = inputs.project()
        options: dict[str, Any] = {"exact_tokens": inputs.exact_tokens, "key_mask": inputs.key_mask}
        mass = block_mass(q, k, self._settings.block_size, **options, backend=self._backend).sum(0)
        if not mass.isfinite().all():
            raise InputError(
                f"Self-attention layer {layer} of {self.name} has NaN or infinite queries or keys. "
                "Calibrate in bfloat16 or float32, on a model whose dense output is sound."
            )
        if inputs.call.grid not in self.by_grid:
            with torch.inference_mode(False):  # Or it could not be added to outside that mode.
                empty = torch.zeros(self._layers, *mass.shape, device="cpu")
            self.by_grid[inputs.call.grid] = _Statistics(empty, [0] * self._layers)
        statistics = self.by_grid[inputs.call.grid]
        statistics.mass[layer] += mass.cpu()
        statistics.calls[layer] += 1


class Calibration:
    """Observes whatever runs inside its `with` block. The output stays dense, bit for bit.

    Args:
        target: A Wan or Z-Image pipeline, or its bare transformer.
        preset: "default" or "paper".
        overrides: Single settings: `block_size`, `group_size`, `compensation`.
    """

    def __init__(self, target: Any, preset: str = "default", *, backend: Backend = "auto", **overrides: Any) -> None:
        require_backend(backend)
        self.settings = Settings.from_preset(preset, **overrides)
        self._target = target
        transformers = adapted_transformers(target)
        self._fingerprints = {name: adapter.fingerprint(model) for name, (model, adapter) in transformers.items()}
        self._observers = {
            name: _Observer(name, len(adapter.layers(model)), self.settings, backend)
            for name, (model, adapter) in transformers.items()
        }
        self._swaps: list[Swap] = []

    def __enter__(self) -> Self:
        self._swaps.append(Swap(self._target, make_processors(self._target, self._observers.__getitem__)))
        return self

    def __exit__(self, *exception: object) -> None:
        self._swaps.pop().undo()

    def masks(
        self, density: float | None = None, tau: float | None = None, *, provenance: Provenance | None = None
    ) -> Masks:
        """Masks for every grid seen so far, that keep `density` of the blocks or cover `tau` of each row's mass."""
        check_sparsity(density, tau)
        if density is None and tau is None:
            density = DEFAULT_DENSITY
        sets, bits = [], []
        for observer in self._observers.values():
            for grid, statistics in observer.by_grid.items():
                if not all(statistics.calls):
                    raise InputError(
                        f"Layer {statistics.calls.index(0)} of {observer.name} never ran at the token grid "
                        f"{format_grid(grid)}. Let a whole call finish inside the `with` block."
                    )
                sets.append(MaskSet(transformer=observer.name, grid=grid, phases=[Phase(calls=max(statistics.calls))]))
                bits.append(_choose_blocks(statistics.mass, density, tau)[None])
        if not sets:
            reasons = "; ".join(reason for observer in self._observers.values() for reason in observer.skipped)
            raise InputError(f"Calibration has seen nothing: {reasons or 'run the model inside its `with` block'}.")
        provenance = provenance or Provenance(model=str(self._target.config.get("_name_or_path", "")))
        header = MasksHeader(
            settings=self.settings,
            provenance=provenance.model_copy(update={"density": density, "tau": tau}),
            fingerprints=self._fingerprints,
            sets=sets,
        )
        return Masks(header, bits)


def _choose_blocks(mass: Tensor, density: float | None, tau: float | None) -> Tensor:
    layers = covering_mask_at_density(mass, density) if density else (covering_mask(m, tau or 1.0) for m in mass)
    return torch.stack([pack_bits(layer) for layer in layers])
