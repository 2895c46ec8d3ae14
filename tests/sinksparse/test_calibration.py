from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import sinksparse_plugin as sinksparse
from sinksparse_plugin.ops.bits import unpack_bits
from tests.sinksparse.reference import mass_by_token
from tests.sinksparse.tiny import Wan, ZImage, hook_count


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
