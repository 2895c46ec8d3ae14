"""Block scores, summed over what calibration has seen, in bands of noise level."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparseattn_core.errors import MismatchError


@dataclass(eq=False)
class Band:
    levels: set[float]
    scores: Tensor  # float32 (layers, heads, blocks, blocks), on the host.
    calls: list[int]  # For each layer.

    def absorb(self, other: "Band") -> None:
        self.levels |= other.levels
        self.scores += other.scores
        self.calls = [sum(pair) for pair in zip(self.calls, other.calls, strict=True)]


class Statistics:
    """The bands of one transformer at one grid, the noisiest first. Each becomes a phase.

    A bare transformer's schedule isn't known beforehand, and a large model has no room for every step's scores. So a
    new level starts a band, and when there are too many, the two neighbours with the fewest steps become one.
    """

    def __init__(self, layers: int, most_bands: int) -> None:
        self.bands: list[Band] = []
        self._layers, self._most_bands = layers, most_bands

    def add(self, noise_level: float, layer: int, scores: Tensor) -> None:
        band = self._band_for(round(noise_level, 4), scores.shape)
        band.scores[layer] += scores.cpu()
        band.calls[layer] += 1

    def absorb(self, bands: list[Band]) -> None:
        """Add what another process saw of the same schedule."""
        if [band.levels for band in bands] != [band.levels for band in self.bands]:
            raise MismatchError("The processes ran other schedules. Give each the same steps.")
        for band, other in zip(self.bands, bands, strict=True):
            band.absorb(other)

    def _band_for(self, level: float, shape: torch.Size) -> Band:
        place = sum(min(band.levels) > level for band in self.bands)
        if place == len(self.bands) or max(self.bands[place].levels) < level:
            if len(self.bands) < self._most_bands:
                self._insert(place, shape)
            else:
                place = self._make_room(place, shape)
        self.bands[place].levels.add(level)
        return self.bands[place]

    def _make_room(self, place: int, shape: torch.Size) -> int:
        steps = [len(band.levels) for band in self.bands]
        steps.insert(place, 1)
        first = min(reversed(range(len(steps) - 1)), key=lambda n: steps[n] + steps[n + 1])  # Late steps matter least.
        if place in (first, first + 1):  # The new level joins a neighbour.
            return first
        first, place = (first, place - 1) if first < place else (first - 1, place)
        self.bands[first].absorb(self.bands.pop(first + 1))
        self._insert(place, shape)
        return place

    def _insert(self, place: int, shape: torch.Size) -> None:
        with torch.inference_mode(False):  # Or it could not be added to outside that mode.
            scores = torch.zeros(self._layers, *shape, dtype=torch.float32, device="cpu")
        self.bands.insert(place, Band(set(), scores, [0] * self._layers))
