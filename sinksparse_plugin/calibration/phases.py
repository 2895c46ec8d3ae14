"""Dividing a generation into phases, and its density among them."""

import numpy as np

from sinksparse_plugin.calibration.statistics import Band
from sinksparse_plugin.masks.header import Phase

_NEAR = 0.15  # A noise level further than this from any that was seen runs dense.
_PLAIN_DENSITY = 0.3  # Below it the weights grow steeper, until it has halved.


def phases_of(bands: list[Band]) -> list[Phase]:
    """Each reaches halfway to its neighbours, so that masks serve another step count too."""
    highest, lowest = ([end(band.levels) for band in bands] for end in (max, min))
    borders = [1.0, *((low + high) / 2 for low, high in zip(lowest, highest[1:], strict=False)), 0.0]
    return [
        Phase(
            highest_noise=min(highest[n] + _NEAR, borders[n]),
            lowest_noise=max(lowest[n] - _NEAR, borders[n + 1]),
            calls=max(band.calls),
        )
        for n, band in enumerate(bands)
    ]


def phase_densities(calls: list[int], weights: tuple[float, ...], density: float, least: float) -> list[float]:
    """Densities from `least` to 1 whose mean over the calls is `density`.

    `weights` are for equal parts of the generation, and a phase takes the mean of those that it spans. The
    less there is to spend, the more it pays to spend it on the steps that matter most.
    """
    steep = np.array(weights) ** np.sqrt(np.clip(_PLAIN_DENSITY / density, 1, 2))
    shares = np.array(calls) / sum(calls)
    spent = np.interp(np.cumsum([0, *shares]), np.linspace(0, 1, len(weights) + 1), np.cumsum([0, *steep]))
    relative = np.diff(spent) / shares
    scales = np.sort([*(least / relative), *(1 / relative)])  # The mean density is linear between these.
    means = np.clip(scales[:, None] * relative, least, 1) @ shares
    return np.clip(np.interp(density, means, scales) * relative, least, 1).tolist()
