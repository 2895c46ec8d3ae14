import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import sinksparse_plugin as sinksparse
from tests.sinksparse.tiny import Wan, calibrated


def test_a_file_holds_all_that_inference_needs(tmp_path):
    model, path = Wan.model(), tmp_path / "masks.safetensors"
    masks = calibrated(Wan, model, preset="paper", group_size=2)
    masks.save(path)
    loaded = sinksparse.Masks.load(path)
    assert (loaded.header, loaded.density) == (masks.header, masks.density)
    outputs = []
    for source in (masks, str(path)):
        with sinksparse.apply(model, source):
            outputs.append(Wan.call(model))
    assert torch.equal(*outputs)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda bits: {"bits.0": bits | 128}, "out of range"),
        (lambda bits: {"bits.0": bits * 0}, "nothing kept"),
        (lambda bits: {"bits.0": bits[:, :1].clone()}, "not torch.uint8"),
        (lambda bits: {"bits.0": bits.float()}, "not torch.uint8"),
        (lambda bits: {"other": bits}, "not torch.uint8"),
    ],
)
def test_damaged_masks_are_refused_on_loading(tmp_path, damage, message):
    good, bad = tmp_path / "good.safetensors", tmp_path / "bad.safetensors"
    calibrated(Wan, Wan.model()).save(good)
    with safe_open(good, "pt") as file:
        save_file(damage(load_file(good)["bits.0"]), bad, file.metadata())
    with pytest.raises(ValueError, match=message):
        sinksparse.Masks.load(bad)
