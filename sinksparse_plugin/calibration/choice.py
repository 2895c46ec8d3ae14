"""Choosing masks from the scores that calibration has summed."""

from collections.abc import Iterable

import torch
from torch import Tensor

from sinksparse_plugin.attention.call import Grid
from sinksparse_plugin.calibration.phases import phase_densities, phases_of
from sinksparse_plugin.calibration.selection import best_blocks, covering_mask, covering_mask_at_density
from sinksparse_plugin.calibration.statistics import Band
from sinksparse_plugin.calibration.statistics_file import Bands
from sinksparse_plugin.masks.header import MaskSet, Phase
from sinksparse_plugin.settings import Settings
from sparseattn_core.block_sparse.bits import pack_bits
from sparseattn_core.errors import InputError
from sparseattn_core.schema import require_share

DEFAULT_DENSITY = 0.3


def density_to_keep(density: float | None, tau: float | None) -> float | None:
    """From what the user gave. It is None if `tau` decides."""
    if density is not None and tau is not None:
        raise InputError("Give density or tau, not both.")
    for name, value in (("density", density), ("tau", tau)):
        if value is not None:
            require_share(name, value)
    return DEFAULT_DENSITY if density is None and tau is None else density


def choose_masks(
    seen: Bands, settings: Settings, density: float | None, tau: float | None
) -> tuple[list[MaskSet], list[Tensor]]:
    """A set of masks, and its bits, for each transformer and grid."""
    sets, bits = [], []
    for (name, grid), bands in seen.items():
        densities = _densities(seen, grid, settings, density) if density else {}
        phases = phases_of(bands) if len(settings.phase_weights) > 1 else [Phase(calls=max(bands[0].calls))]
        sets.append(MaskSet(transformer=name, grid=grid, phases=phases))
        bits.append(torch.stack([_choose_blocks(band.scores, settings, densities.get(band), tau) for band in bands]))
    return sets, bits


def _densities(seen: Bands, grid: Grid, settings: Settings, density: float) -> dict[Band, float]:
    """A generation runs through the bands of all the pipeline's transformers, from the noisiest down."""
    bands = [band for key in seen if key[1] == grid for band in seen[key]]
    bands.sort(key=lambda band: -max(band.levels))
    calls, diagonal = [sum(band.calls) for band in bands], 1 / bands[0].scores.shape[-1]
    return dict(zip(bands, phase_densities(calls, settings.phase_weights, density, diagonal), strict=True))


def _choose_blocks(scores: Tensor, settings: Settings, density: float | None, tau: float | None) -> Tensor:
    layers: Iterable[Tensor]
    if settings.threshold == "model":
        layers = best_blocks(scores, density, tau)
    elif density:
        layers = covering_mask_at_density(scores, density)
    else:
        layers = (covering_mask(layer, tau or 1.0) for layer in scores)
    return torch.stack([pack_bits(layer) for layer in layers])
