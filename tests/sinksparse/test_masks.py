import json
import warnings
from pathlib import Path

import pytest
import torch
from diffusers import WanTransformer3DModel
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file

import sinksparse_plugin as sinksparse
from sinksparse_plugin.cli.inspect import print_masks
from sinksparse_plugin.masks.header import MasksHeader
from sinksparse_plugin.masks.tiling import tiled_order
from sparseattn_core.artifacts import load_header, save_artifact
from sparseattn_core.block_sparse.bits import unpack_bits
from sparseattn_core.errors import InputError
from tests.damage import SEEDED, damaged_copy
from tests.sinksparse.tiny import Wan, calibrated

FILES = Path(__file__).parent.parent / "formats" / "1"  # Every later release must open them. Never make them again.


@pytest.fixture(scope="module")
def stored_model():
    return WanTransformer3DModel.from_pretrained(FILES / "wan").requires_grad_(False)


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
    save_artifact(bad, load_header(good, MasksHeader), damage(load_file(good)["bits.0"]), overwrite=False)
    with pytest.raises(ValueError, match=message):
        sinksparse.Masks.load(bad)


def test_masks_of_version_1_mean_what_they_meant(stored_model):
    masks, expected = sinksparse.Masks.load(FILES / "masks.safetensors"), load_file(FILES / "meaning.safetensors")
    assert torch.equal(unpack_bits(masks.bits[0], 14), expected["kept"])
    assert torch.equal(tiled_order((3, 7, 10), 16), expected["order"])
    with sinksparse.apply(stored_model, masks):
        torch.testing.assert_close(Wan.call(stored_model)[0, 0], expected["output"], rtol=0, atol=1e-4)


def test_masks_of_version_2_keep_their_correction(stored_model):
    masks = sinksparse.Masks.load(FILES.with_name("2") / "masks.safetensors")
    with sinksparse.apply(stored_model, masks):
        found = Wan.call(stored_model)[0, 0]
    expected, uncorrected = (load_file(FILES.with_name(n) / "meaning.safetensors")["output"] for n in "21")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert (found - uncorrected).abs().max() > 1e-3


def test_masks_of_version_3_keep_their_precision_and_older_ones_stay_in_16_bits(stored_model):
    masks = [sinksparse.Masks.load(FILES.with_name(n) / "masks.safetensors") for n in "123"]
    assert [x.settings.precision for x in masks] == ["16bit", "16bit", "8bit"]
    with sinksparse.apply(stored_model, masks[2]) as run:
        found = Wan.call(stored_model)[0, 0]
    expected, unrounded = (load_file(FILES.with_name(n) / "meaning.safetensors")["output"] for n in "32")
    assert (found - expected).norm() < 0.3 * (unrounded - expected).norm()
    assert run.report().eight_bit_calls == run.report().sparse_calls > 0


def test_new_masks_can_join_a_version_1_file_which_stays_uncorrected(stored_model):
    with sinksparse.Calibration(stored_model, block_size=16) as calibration:
        Wan.call(stored_model, 10, 7)
    joined = sinksparse.Masks.load(FILES / "masks.safetensors").with_grids_of(calibration.masks())
    assert (len(joined.grids), joined.settings.correction, calibration.settings.correction) == (2, False, True)


@pytest.mark.parametrize("change", [{"preset": "paper"}, {"group_size": 8}, {"compensation": "none"}])
def test_the_correction_is_off_where_it_does_not_apply_and_refused_if_asked_for(change):
    assert not sinksparse.Settings.from_preset(**change).correction
    with pytest.raises(ValueError, match="correction needs"):
        sinksparse.Settings.from_preset(**change, correction=True)


def test_statistics_of_version_1_give_the_masks_that_they_gave(stored_model):
    calibration = sinksparse.Calibration(stored_model, block_size=16)
    calibration.load_statistics(FILES / "statistics.safetensors")
    assert torch.equal(calibration.masks(0.4).bits[0], load_file(FILES / "masks.safetensors")["bits.0"])


def test_new_statistics_have_the_settings_of_version_1(stored_model, tmp_path):
    (calibration := sinksparse.Calibration(stored_model, block_size=16)).load_statistics(
        old := FILES / "statistics.safetensors"
    )
    calibration.save_statistics(new := tmp_path / "new")
    headers = [json.loads(safe_open(path, "pt").metadata()["header"]) for path in (old, new)]
    assert headers[0]["settings"] == headers[1]["settings"]


@pytest.mark.parametrize("name", ["masks", "statistics"])
@SEEDED
@given(data=st.data())
def test_a_damaged_file_is_refused_or_works(stored_model, tmp_path_factory, name, data):
    path = damaged_copy(FILES / f"{name}.safetensors", data, tmp_path_factory)
    try:
        if name == "statistics":
            (calibration := sinksparse.Calibration(stored_model, block_size=16)).load_statistics(path)
        masks = calibration.masks() if name == "statistics" else sinksparse.Masks.load(path)
        print_masks(masks, as_json=True)
        with sinksparse.apply(stored_model, masks), warnings.catch_warnings(action="ignore"):
            assert Wan.call(stored_model).isfinite().all()
    except InputError:
        pass
