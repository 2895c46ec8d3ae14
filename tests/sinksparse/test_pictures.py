import numpy as np

from sinksparse_plugin.cli.captions import side_by_side
from sinksparse_plugin.cli.evaluation.plots import plot_masks
from sparseattn_core.block_sparse.bits import unpack_bits
from tests.sinksparse.tiny import Wan, calibrated


def test_each_side_keeps_its_frames_under_its_own_caption():
    left, right = np.random.default_rng(0).random((2, 3, 16, 96, 3))
    both, swapped = (side_by_side({first: left, second: right}) for first, second in ("AB", "BA"))
    assert np.array_equal(both[:, -16:], np.concatenate([left, right], axis=2))
    assert np.array_equal(both[:, :-16, :96], swapped[:, :-16, 96:])
    assert not np.array_equal(both[:, :-16, :96], both[:, :-16, 96:])


def test_the_plot_shows_the_chosen_mask_in_the_colours_of_its_legend():
    masks = calibrated(Wan, Wan.model())
    (axes,) = (axes for axes in plot_masks(masks, 0, 0, 1, 1).axes if axes.get_legend())
    (image,), legend, bits = axes.images, axes.get_legend(), masks.bits[0][0, 1, 1]
    colours = {
        text.get_text(): patch.get_facecolor() for text, patch in zip(legend.texts, legend.legend_handles, strict=True)
    }
    expected = np.where(unpack_bits(bits, len(bits)).numpy()[..., None], colours["exact"], colours["pooled"])
    assert np.allclose(image.to_rgba(image.get_array()), expected)
