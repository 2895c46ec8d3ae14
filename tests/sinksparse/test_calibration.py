from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import sinksparse_plugin as sinksparse
from sparseattn_core.block_sparse.bits import pack_bits, unpack_bits
from tests.sinksparse.reference import mass_by_token
from tests.sinksparse.tiny import Wan, ZImage, calibrated, hook_count


@pytest.mark.parametrize("family", [Wan, ZImage])
def test_the_output_stays_dense_bit_for_bit(family):
    model = family.model()
    with sinksparse.Calibration(model):
        observed = family.call(model)
    assert torch.equal(observed, family.call(model))
    assert hook_count(model) == 0


def test_paper_masks_cover_the_mean_mass_of_the_stock_models_own_attention():
    model = Wan.model()
    spy = mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention)
    with sinksparse.Calibration(model, preset="paper", block_size=32) as calibration, spy as attention:
        for seed in range(2):
            Wan.call(model, seed=seed)
    self_attention = [call.kwargs for call in attention.call_args_list[::2]]
    mass = torch.stack([mass_by_token(call["query"], call["key"], 32) for call in self_attention])
    mean = mass.unflatten(0, (2, 2)).mean((0, 2))  # Over the calls and the batch.
    for tau in (0.5, 0.85):
        masks = calibration.masks(tau=tau)
        assert torch.equal(unpack_bits(masks.bits[0][0], 7), sinksparse.covering_mask(mean, tau))


def test_every_grid_that_was_seen_gets_masks():
    model = Wan.model()
    with sinksparse.Calibration(model, block_size=16) as calibration:
        for size in ((7, 10), (10, 7)):
            Wan.call(model, *size)
    masks = calibration.masks()
    assert [mask_set.grid for mask_set in masks.header.sets] == [(3, 7, 10), (3, 10, 7)]
    assert masks.density == pytest.approx(0.3, abs=0.01)


def test_nan_is_refused_and_its_layer_named():
    model = Wan.model()
    model.blocks[1].attn1.to_k.bias[0] = torch.nan
    with pytest.raises(ValueError, match="layer 1 of transformer has NaN"), sinksparse.Calibration(model):
        Wan.call(model)
    assert hook_count(model) == 0


@pytest.mark.parametrize(
    ("settings", "sparsity", "message"),
    [
        ({"preset": "best"}, {}, "preset must be"),
        ({"blocksize": 64}, {}, "unknown key 'blocksize'"),
        ({"block_size": "large"}, {}, "block_size"),
        ({}, {"density": 0.3, "tau": 0.8}, "not both"),
        ({}, {"density": 0}, "density must be"),
        ({}, {}, "seen nothing"),
    ],
)
def test_bad_input_is_named(settings, sparsity, message):
    with pytest.raises(ValueError, match=message):
        sinksparse.Calibration(Wan.model(), **settings).masks(**sparsity)


def scores_of(family, model):
    with sinksparse.Calibration(model, block_size=16) as calibration:
        family.call(model)
    (statistics,) = calibration.observers["transformer"].by_grid.values()
    return statistics.bands[0].scores


def test_scaling_z_images_output_projection_which_a_norm_follows_changes_no_score():
    model = ZImage.model()
    before = scores_of(ZImage, model)
    model.layers[0].attention.to_out[0].weight *= 100
    torch.testing.assert_close(scores_of(ZImage, model), before, rtol=0.02, atol=0)


@pytest.mark.parametrize("family", [Wan, ZImage])
def test_a_score_predicts_how_far_the_residual_stream_moves_when_its_block_is_left_out(family):
    model = family.model(layers=1)
    block = model.blocks[0] if family is Wan else model.noise_refiner[0]
    scores, streams = scores_of(family, model)[0], []
    masks = calibrated(family, model, 1.0)
    blocks = masks.bits[0].shape[3]
    mask = unpack_bits(masks.bits[0], blocks)
    mask[0, 0, 1, 2, 7] = False
    with (block.norm2 if family is Wan else block.ffn_norm1).register_forward_pre_hook(
        lambda _, x: streams.append(x[0])
    ):
        family.call(model)
        with sinksparse.apply(model, sinksparse.Masks(masks.header, [pack_bits(mask)])):
            family.call(model)
    moved = ((streams[1] - streams[0]).square().sum(-1) / streams[0].square().sum(-1)).sum() / 16
    assert scores[1, 2, 7].item() == pytest.approx(moved.item(), rel=0.2)


def test_each_phase_has_its_own_density_and_a_far_noise_level_has_the_mean():
    model = Wan.model()
    with sinksparse.Calibration(model, block_size=16, phase_weights=[3, 1]) as calibration:
        for timestep in (1000, 800):
            Wan.call(model, timestep=timestep)
    masks = calibration.masks(density=0.4)
    assert masks.density == pytest.approx(0.4, abs=0.01)
    for timestep, density in ((950, 0.6), (700, 0.2), (100, 0.4)):
        with sinksparse.apply(model, masks) as run:
            Wan.call(model, timestep=timestep)
        assert run.report().density == pytest.approx(density, abs=0.01)


@pytest.mark.parametrize("block_size", [64, "64", 64.0])
def test_a_group_is_a_quarter_of_a_block_however_that_is_written(block_size):
    assert sinksparse.Settings.from_preset(block_size=block_size).group_size == 16
