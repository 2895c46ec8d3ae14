"""Attention masks that change for tokens which are already cached."""

import pytest
import torch

import openattn_plugin as openattn
from tests.openattn.tiny import cache_of, generate, llama, tokens, with_cache
from tests.support import error


def decode(model, text, cache, masks):
    start = cache.get_seq_length()
    steps = [(text[:, n, None], mask if mask is None else mask[:, : n + 1]) for n, mask in enumerate(masks, start)]
    return torch.cat([model(*step, **with_cache(model, cache)).logits for step in steps], dim=1)


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("is_index", [False, True])
def test_hidden_tokens_have_no_effect_on_any_later_step(preset, is_index):
    model, text, mask = llama(), tokens(606), torch.ones(1, 606, dtype=torch.long)
    masks, results = [mask.clone()] * 2 + [mask] * 4, []
    mask[:, 50:300] = 0
    for poison in (0, 1e4):
        with openattn.apply(model, budget=0.3, preset=preset) as run:
            cache = openattn.index(model, text[:, :600]) if is_index else cache_of(model, model(text[:, :600]))
            decode(model, text, cache, masks[:2])
            for layer in cache.layers:
                layer.values[:, :, 50:300] += poison
            results.append(decode(model, text, cache, masks[2:]))
    torch.testing.assert_close(*results)
    assert run.report().dense_reasons["the attention mask has changed for earlier tokens"] == 2
    assert run.report().sparse_calls == 10


@pytest.mark.parametrize("later", ["another", "ones", None])
def test_tokens_that_a_mask_shows_again_are_seen_as_in_stock(later):
    model, text, mask = llama(), tokens(303), (torch.arange(303) >= 200).long()[None]
    masks = [{"another": 1 - mask.roll(-9, 1), "ones": torch.ones_like(mask), None: None}[later]] * 3

    def logits():
        return decode(model, text, cache_of(model, model(text[:, :300], mask[:, :300])), masks)

    with openattn.apply(model, budget=0.95, preset="paper"):
        found = logits()
    assert error(found, logits()) < 0.03


def test_the_next_question_finds_the_document_whole_again():
    model, question, mask = llama(), tokens(305), (torch.arange(305) % 3 > 0).long()[None]
    with openattn.apply(model, budget=0.2):
        cache = openattn.index(model, question[:, :300])
        decode(model, question, cache, [mask] * 3)
        expected = generate(model, question, cache=openattn.index(model, question[:, :300]))
        assert torch.equal(generate(model, question, cache=cache), expected)


@pytest.mark.parametrize("first_use", ["masked prompt", "custom mask on an index"])
def test_generate_with_no_mask_keeps_no_key_that_was_made_under_one(first_use):
    model, text, mask = llama(), tokens(305), (torch.arange(305) % 100 < 50)[None]
    with openattn.apply(model, budget=1.0):
        if first_use == "masked prompt":
            generate(model, text, 1, cache := openattn.OpenAttentionCache(), attention_mask=mask.long())
        else:
            cache = openattn.index(model, text[:, :300])
            model(text[:, 300:303], mask[:, None, None, :303].expand(-1, 1, 3, -1), **with_cache(model, cache))
        found = generate(model, text, 2, cache)
    torch.testing.assert_close(found, generate(model, text, 2), rtol=0, atol=1e-4)
