"""Models are served by what their attention does."""

import pytest
import torch

import openattn_plugin as openattn
from openattn_plugin.cluster_index.rope import rotate
from openattn_plugin.integrations.transformers.adapter import Adapter
from tests.openattn.families import IMAGE, TEXT, VISION, inputs_of, model_of
from tests.openattn.tiny import cache_of, forced, generate, with_cache
from tests.support import error

FAMILIES = [*TEXT, *VISION]
HYBRIDS = ["qwen3_5_text", "qwen3_5"]
ONE_FULL_LAYER = ["ministral", "gemma3_text", "gemma3", *HYBRIDS]


def text(length):
    return torch.randint(2, IMAGE, (1, length))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_stock_at_a_budget_of_1_and_sparse_below_it(name):
    model, (token_ids, inputs) = model_of(name), inputs_of(name)
    stock = generate(model, token_ids, 4, logits_processor=[forced], **inputs)
    with openattn.apply(model, 1.0):
        torch.testing.assert_close(generate(model, token_ids, 4, logits_processor=[forced], **inputs), stock)
    errors = []
    for budget in (0.25, 0.95):
        with openattn.apply(model, budget, lloyd_rounds=1) as run:
            errors.append(error(generate(model, token_ids, 4, logits_processor=[forced], **inputs), stock))
        assert run.report().sparse_calls == 3 * (1 if name in ONE_FULL_LAYER else 2)
    assert 0 < errors[1] < 0.7 * errors[0]
    torch.testing.assert_close(generate(model, token_ids, 4, logits_processor=[forced], **inputs), stock)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "gpt2"])
def test_each_layers_rope_is_found(name):
    """With the right one undone, a query is the same wherever its text begins."""
    model, token_ids, memories = model_of(name), text(40), []
    adapter = Adapter(model)
    with openattn.apply(model):
        for start in (0, 300):
            positions = start + torch.arange(40)[None]
            output = adapter.decoder(input_ids=token_ids, position_ids=positions, use_cache=True)
            memories.append([memory.question for memory in cache_of(model, output).kv.state.queries])
    torch.testing.assert_close(*memories, atol=2e-3, rtol=0)
    assert not torch.allclose(rotate(memories[0][0], torch.tensor([300]), adapter.rotation(0)), memories[0][0])


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in HYBRIDS])
def test_a_saved_index_answers_one_question_after_another(name, tmp_path):
    model, document = model_of(name), text(100)
    prompts = [torch.cat([document, text(length)], dim=1) for length in (9, 12)]
    stock = [generate(model, prompt, 3) for prompt in prompts]
    with openattn.apply(model, 1.0):
        openattn.index(model, document).save(tmp_path / "index")
        index = openattn.OpenAttentionCache.load(tmp_path / "index", model)
        torch.testing.assert_close([generate(model, prompt, 3, index) for prompt in prompts], stock)
    for parameter in Adapter(model).attentions[0].parameters():
        parameter.mul_(1.5)
    with pytest.raises(ValueError, match="other"):
        openattn.OpenAttentionCache.load(tmp_path / "index", model)


@pytest.mark.parametrize("name", ["llava", "qwen3_vl", "qwen3_5_text"])
def test_naming_the_plugin_at_load_time_reaches_a_wrapped_or_hybrid_model(name):
    model, (token_ids, inputs) = model_of(name, attn_implementation="openattention"), inputs_of(name)
    output = model.generate(token_ids, max_new_tokens=2, return_dict_in_generate=True, **inputs)
    assert torch.equal(cache_of(model, output).token_ids, output.sequences[:, :-1])


def with_an_image(name):
    token_ids, inputs = inputs_of(name)
    return token_ids[:1], {key: x[: len(x) // 2] for key, x in inputs.items()}


@pytest.mark.parametrize("name", ["llava", "qwen3_vl", "qwen3_5"])
def test_a_cache_never_answers_about_another_image_with_the_same_ids(name):
    model, (token_ids, first), cache = model_of(name), with_an_image(name), openattn.OpenAttentionCache()
    second = first | {"pixel_values": -first["pixel_values"]}
    stock = generate(model, token_ids, 3, **second)
    with openattn.apply(model, 1.0):
        assert error(generate(model, token_ids, 3, cache, **first), stock) > 1e-3
        torch.testing.assert_close(generate(model, token_ids, 3, cache, **second), stock)
        token_ids[0, 5] += 1
        with pytest.raises(ValueError, match="Give all of its images again"):
            generate(model, token_ids, 3, cache)


def test_qwen_vls_positions_follow_the_cache_and_not_the_last_call():
    model, (token_ids, inputs), prompt = model_of("qwen3_vl"), with_an_image("qwen3_vl"), text(60)
    stock, cache = generate(model, prompt, 3), openattn.OpenAttentionCache()
    with openattn.apply(model, 1.0):
        index = openattn.index(model, prompt[:, :50])
        turn = model.generate(token_ids, max_new_tokens=2, **inputs, **with_cache(model, cache))
        torch.testing.assert_close(generate(model, prompt, 3, index), stock)
        found = generate(model, turn := torch.cat([turn, text(5)], dim=1), 3, cache)
    inputs |= {"attention_mask": torch.ones_like(turn), "mm_token_type_ids": (turn == IMAGE).long()}
    torch.testing.assert_close(found, generate(model, turn, 3, **inputs))


def test_drafts_after_a_vision_models_cached_tokens_are_refused():
    model, prompt = model_of("llava"), text(60)
    with openattn.apply(model, 1.0), pytest.raises(ValueError, match="Drafts can't follow cached tokens"):
        generate(model, prompt, 3, openattn.index(model, prompt[:, :50]), prompt_lookup_num_tokens=2)


def test_a_vision_models_forward_loop_makes_a_cache_that_knows_its_tokens_and_turns_sparse():
    model, prompt = model_of("gemma3"), text(100)
    with openattn.apply(model, 0.5) as run:
        cache = cache_of(model, model(prompt, use_cache=True))
        assert torch.equal(cache.token_ids, prompt)
        model(text(1), **with_cache(model, cache))
    assert run.report().sparse_calls == 1


def test_positions_that_a_decoder_counts_from_its_mask_hold_in_a_sparse_step():
    model, (token_ids, inputs) = model_of("opt", ffn_dim=16, init_std=0.2), inputs_of("opt")
    logits, mask = [], inputs["attention_mask"]
    for positions in ({}, {"position_ids": mask.sum(-1, keepdim=True) - 1}):
        with openattn.apply(model, 0.5):
            cache = cache_of(model, model(token_ids[:, :-1], attention_mask=mask[:, :-1]))
            logits.append(model(token_ids[:, -1:], attention_mask=mask, **positions, **with_cache(model, cache)).logits)
    torch.testing.assert_close(*logits)


def test_a_model_whose_depth_has_changed_is_tried_again():
    model, prompt = model_of("llama", num_hidden_layers=3), text(100)
    for depth, kept in ((2, 3), (3, 3), (3, 1)):
        model.config.num_hidden_layers, model.model.layers = depth, model.model.layers[:kept]
        with openattn.apply(model, 0.5) as run:
            generate(model, prompt, 2)
        assert run.report().sparse_calls == min(depth, kept)


def test_a_window_is_sparse_until_the_context_outgrows_it():
    model, prompt = model_of("mistral", sliding_window=103), text(100)
    with openattn.apply(model, 0.3) as run:
        generate(model, prompt, 6)
    assert (run.report().sparse_calls, run.report().dense_reasons["the layer has a sliding window"]) == (6, 4)


def test_a_hybrids_cache_serves_beams_a_second_turn_and_another_prompt():
    model, prompt, cache = model_of("qwen3_5_text"), text(50), openattn.OpenAttentionCache()
    beams, first = (model.generate(prompt, max_new_tokens=5, num_beams=n) for n in (3, 1))
    later = [torch.cat([first, text(7)], dim=1), torch.cat([prompt[:, :30], text(7)], dim=1)]
    stock, lengths = [generate(model, x, 3) for x in later], []
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: lengths.append(output.shape[1]))
    with openattn.apply(model, 1.0):
        assert torch.equal(model.generate(prompt, max_new_tokens=5, num_beams=3), beams)
        generate(model, prompt, 5, cache)
        lengths.clear()
        torch.testing.assert_close([generate(model, x, 3, cache) for x in later], stock, atol=1e-4, rtol=0)
    assert lengths == [8, 1, 1, 37, 1, 1]


def test_a_hybrid_refuses_what_needs_its_state_rewound(tmp_path):
    model, prompt, cache = model_of("qwen3_5_text"), text(50), openattn.OpenAttentionCache()
    with openattn.apply(model, 1.0):
        with pytest.raises(ValueError, match="recurrent layer's state can't be rewound"):
            openattn.index(model, prompt)
        model(prompt, **with_cache(model, cache))
        with pytest.raises(ValueError, match="recurrent layer's state can't be stored"):
            cache.save(tmp_path / "cache")
        with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            model(text(1), **with_cache(model, cache))
        with pytest.raises(ValueError, match="spoilt"):
            model(text(1), **with_cache(model, cache))


@pytest.mark.parametrize(
    ("name", "options", "feature"),
    [
        ("gemma2", {}, "a cap on the attention's logits"),
        ("gpt_oss", {"num_local_experts": 4}, "learned attention sinks"),
        ("deepseek_v3", {}, "latent attention"),
        ("diffllama", {"num_key_value_heads": 2}, "differential attention|changed after the cache"),
        ("bloom", {}, "attention interface"),
        ("bert", {}, "isn't causal"),
        ("mamba", {}, "no layer that caches|no cache of keys"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_its_feature(name, options, feature):
    model = model_of(name, **options)
    with pytest.raises(ValueError, match=feature):
        openattn.apply(model)
    assert not any(hasattr(getattr(module, "config", None), "stock_module") for module in model.modules())


def test_the_trial_leaves_a_model_in_training_mode_and_draws_no_random_number():
    model, state = model_of("gpt2").train(), torch.get_rng_state()
    with openattn.apply(model):
        assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
