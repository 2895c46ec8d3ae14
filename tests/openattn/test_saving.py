"""What a saved cache holds."""

import stat

import pytest
import torch
from safetensors.torch import load_file

import openattn_plugin as openattn
from tests.openattn.tiny import cache_of, generate, llama, tokens, with_cache


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("use", ["question", "long answer", "merged ending", "document alone", "beams", "forward"])
def test_an_index_saves_the_same_tensors_whatever_it_was_asked(preset, use, tmp_path):
    model, document = llama(), tokens(300)
    kept, num_new = {"merged ending": (292, 9), "document alone": (300, 0)}.get(use, (300, 9))
    inputs = torch.cat([document[:, :kept], tokens(num_new)], dim=1)
    with openattn.apply(model, budget=0.1, preset=preset):
        cache = openattn.index(model, document)
        cache.save(tmp_path / "before")
        if use == "forward":
            model(inputs[:, 300:], (torch.arange(309) != 7)[None], **with_cache(model, cache))
        else:
            generate(model, inputs, 170 if use == "long answer" else 3, cache, num_beams=3 if use == "beams" else 1)
        length = cache.get_seq_length()
        cache.save(tmp_path / "after")
    torch.testing.assert_close(load_file(tmp_path / "after"), load_file(tmp_path / "before"), rtol=0, atol=0)
    assert cache.get_seq_length() == length
    assert stat.S_IMODE((tmp_path / "after").stat().st_mode) == 0o600


def test_each_document_of_a_batch_is_saved_once_and_a_dropped_one_is_not(tmp_path):
    model, documents = llama(), tokens(300, 3)
    with openattn.apply(model, budget=0.1):
        cache = openattn.index(model, documents)
        cache.save(tmp_path / "all")
        cache.batch_select_indices(torch.tensor([2, 2, 0]))
        cache.save(tmp_path / "two")
    expected = {name: x[[0, 2]] for name, x in load_file(tmp_path / "all").items()}
    torch.testing.assert_close(load_file(tmp_path / "two"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("count", [1, 3, 9, 100])
def test_a_cropped_index_saves_what_is_left(count, tmp_path):
    model, document = llama(), tokens(300)
    question = torch.cat([document[:, :-count], tokens(5)], dim=1)
    with openattn.apply(model, budget=0.1):
        cache = openattn.index(model, document)
        cache.crop(-count)
        cache.save(tmp_path / "index")
    loaded = openattn.OpenAttentionCache.load(tmp_path / "index", model)
    assert torch.equal(loaded.token_ids, document[:, :-count])
    with openattn.apply(model, budget=1.0):
        found = generate(model, question, cache=loaded)
    torch.testing.assert_close(found, generate(model, question), rtol=0, atol=1e-4)


def test_a_cache_that_is_no_index_saves_all_its_tokens(tmp_path):
    model, mask = llama(), (torch.arange(300) >= torch.tensor([[40], [0]])).long()
    with openattn.apply(model, budget=0.1):
        output = model.generate(tokens(300, 2), attention_mask=mask, max_new_tokens=4, return_dict_in_generate=True)
    cache_of(model, output).save(tmp_path / "cache")
    assert torch.equal(openattn.OpenAttentionCache.load(tmp_path / "cache", model).token_ids, output.sequences[:, :-1])
