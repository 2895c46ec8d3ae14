import random

import pytest
import torch

from sinksparse_plugin.calibration.phases import phase_densities, phases_of
from sinksparse_plugin.calibration.statistics import Statistics

WEIGHTS = (2, 1.2, 0.8, 0.6, 0.4)


def seen(levels, most_bands=5):
    statistics = Statistics(layers=2, most_bands=most_bands)
    for level in levels:
        for layer in range(2):
            statistics.add(level, layer, torch.full((1, 1, 1), level))
    return statistics.bands


@pytest.mark.parametrize(("steps", "sizes"), [(1, [1]), (4, [1] * 4), (8, [1, 1, 2, 2, 2]), (20, [4] * 5)])
def test_phases_have_like_numbers_of_steps(steps, sizes):
    bands = seen([1 - n / steps for n in range(steps)] * 2)
    assert [band.calls for band in bands] == [[2 * size] * 2 for size in sizes]


@pytest.mark.parametrize("most_bands", [1, 2, 5])
def test_in_any_order_each_level_is_summed_in_the_one_band_that_spans_it(most_bands):
    levels = [n / 64 for n in range(0, 64, 4)] + [n / 16 + 0.01 for n in range(16)]
    random.Random(0).shuffle(levels)
    bands = seen(levels, most_bands)
    assert len(bands) == most_bands
    assert [level for band in bands for level in sorted(band.levels)[::-1]] == pytest.approx(sorted(levels)[::-1])
    for band in bands:
        assert band.scores.flatten().tolist() == pytest.approx([sum(band.levels)] * 2)


def test_phases_meet_halfway_and_stop_short_of_levels_that_were_never_near():
    ranges = [
        bound for phase in phases_of(seen([1.0, 0.9, 0.4])) for bound in (phase.highest_noise, phase.lowest_noise)
    ]
    assert ranges == pytest.approx([1.0, 0.95, 0.95, 0.75, 0.55, 0.25])


@pytest.mark.parametrize(
    ("calls", "density", "densities"),
    [
        ([4] * 5, 0.3, [0.6, 0.36, 0.24, 0.18, 0.12]),
        ([4] * 5, 0.6, [1, 0.8, 1.6 / 3, 0.4, 0.8 / 3]),
        ([4] * 5, 1.0, [1] * 5),
        ([2, 3], 0.3, [0.48, 0.18]),
        ([4] * 5, 0.15, [0.3669045, 0.1781606, 0.1004109, 0.06684838, 0.0376756]),
        ([7], 0.3, [0.3]),
        ([4] * 5, 0.001, [0.01] * 5),
    ],
)
def test_early_phases_get_more_and_what_exceeds_one_goes_to_the_others(calls, density, densities):
    assert phase_densities(calls, WEIGHTS, density, least=0.01) == pytest.approx(densities)
