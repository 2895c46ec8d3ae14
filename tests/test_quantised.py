"""Linear layers that a real quantiser has replaced."""

import pytest
import torch
from optimum import quanto

import openattn_plugin as openattn
import sinksparse_plugin as sinksparse
from tests.openattn.tiny import generate, llama, tokens
from tests.sinksparse.tiny import Wan, ZImage, calibrated
from tests.support import error


def quantise(model):
    quanto.quantize(model, weights=quanto.qint8, exclude=["proj_out", "lm_head"])
    quanto.freeze(model)


@pytest.mark.parametrize("family", [Wan, ZImage])
@torch.no_grad()
def test_a_quantised_transformer_takes_the_plain_ones_masks_and_calibrates(family):
    model = family.model()
    full, sparse, plain = calibrated(family, model, 1.0), calibrated(family, model), family.call(model)
    quantise(model)
    stock = family.call(model)
    with sinksparse.apply(model, full) as run:
        assert error(family.call(model), stock) < 1e-5 < error(stock, plain) / 10
    assert run.report().sparse_calls == family.sparse_layers
    assert (calibrated(family, model).bits[0] == sparse.bits[0]).float().mean() > 0.8


def test_a_quantised_language_model_takes_the_plain_ones_geometry():
    model, prompt = llama(), tokens(300)
    geometry, plain = openattn.calibrate(model, [tokens(64)]), generate(model, prompt, 2)
    quantise(model)
    stock = generate(model, prompt, 2)
    with openattn.apply(model, 1.0):
        assert error(generate(model, prompt, 2), stock) < 1e-5 < error(stock, plain) / 10
    with openattn.apply(model, 0.9, geometry) as run:
        assert error(generate(model, prompt, 2), stock) < 0.1
    assert run.report().sparse_calls == 2
