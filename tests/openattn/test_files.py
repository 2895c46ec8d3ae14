"""Files of each format version, which every later release must open, whole and damaged. Never make them again."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import openattn_plugin as openattn
from openattn_plugin.cli.inspect import run_inspection
from openattn_plugin.kv_cache.index_file import read_cluster_sizes
from sparseattn_core.errors import InputError
from tests.damage import SEEDED, damaged_copy
from tests.openattn.tiny import generate, tokens

FILES = Path(__file__).parent.parent / "formats" / "1"


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(FILES / "llama")


def ask(model, cache, **options):
    question = torch.cat([cache.token_ids.clamp(min=0), torch.tensor([[5, 6, 7]])], dim=1)
    with openattn.apply(model, budget=0.2, **options) as run:
        return generate(model, question, 3, cache), run.report()


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("version", ["1", "2"])
def test_an_index_opens_whole_and_its_clusters_are_used(model, preset, version):
    path = FILES.parent / version / f"index-{preset}.safetensors"
    cache, stored = openattn.OpenAttentionCache.load(path, model), load_file(path)
    (layer,), (queries,), codebook = cache.layers, cache.kv.state.queries, cache.kv.fits()[0].codebook
    held = {"keys": layer.keys, "values": layer.values, **queries.tensors(), **codebook.tensors()}
    held = {f"layers.0.{name}": x for name, x in held.items()} | {"token_ids": cache.token_ids}
    torch.testing.assert_close(held | {"is_real": cache.kv.state.history.valid_mask}, stored, rtol=0, atol=0)

    _, report = ask(model, cache, preset=preset)
    assert (report.sparse_calls, cache.kv.fits()[0].codebook is codebook) == (2, True)


def test_a_geometry_of_version_1_opens_whole(model):
    geometry = openattn.Geometry.load(FILES / "geometry.safetensors")
    torch.testing.assert_close(geometry.moments, openattn.calibrate(model, [torch.arange(2, 66)]).moments)
    assert (geometry.header.prompts, geometry.header.tokens) == (1, 64)
    with openattn.apply(model, 0.2, geometry) as run:
        generate(model, tokens(120), 3)
    assert run.report().sparse_calls == 2


@pytest.mark.parametrize("name", ["index-default", "index-paper", "geometry"])
@SEEDED
@given(data=st.data())
def test_a_damaged_file_is_refused_or_works(model, tmp_path_factory, name, data):
    path = damaged_copy(FILES / f"{name}.safetensors", data, tmp_path_factory)
    try:
        run_inspection(str(path), None, force=False, as_json=True)
        if name == "geometry":
            with openattn.apply(model, 0.2, path):
                logits = generate(model, torch.arange(2, 97).repeat(1, 2), 3)
        else:
            assert all((sizes >= 0).all() for sizes in read_cluster_sizes(path))
            logits, _ = ask(model, openattn.OpenAttentionCache.load(path, model), preset=name.removeprefix("index-"))
    except InputError:
        return
    assert logits.isfinite().all()
