import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file

import openattn_plugin as openattn
from openattn_plugin.cluster_index.two_level.index import TwoLevelIndex
from openattn_plugin.kv_cache.index_file import IndexHeader
from sparseattn_core.artifacts import load_header, save_artifact
from tests.openattn.tiny import cache_of, generate, llama, tokens, with_cache
from tests.support import error


@pytest.fixture
def model():
    return llama()


@pytest.fixture
def document():
    return tokens(300)


@pytest.fixture
def saved(model, document, tmp_path):
    with openattn.apply(model, budget=0.1):
        openattn.index(model, document).save(tmp_path / "index.safetensors")
    return tmp_path / "index.safetensors"


def asked(document, length=20):
    return torch.cat([document, tokens(length)], dim=1)


@pytest.mark.parametrize("first_answer", [5, 200])  # The longer one outgrows the clusters, which are fitted again.
def test_a_second_question_gets_the_answer_that_it_would_get_alone(model, document, first_answer):
    first, second = asked(document), asked(document, 9)
    with openattn.apply(model, budget=0.1):
        alone = generate(model, second, cache=openattn.index(model, document))
        cache = openattn.index(model, document)
        generate(model, first, first_answer, cache)
        assert torch.equal(generate(model, second, cache=cache), alone)


@pytest.mark.parametrize("padding", [0, 30])
def test_questions_keep_the_documents_index_and_leave_nothing_in_it(model, padding):
    documents = tokens(300, batch=2)
    documents[1, :padding] = 0
    questions = [torch.cat([documents, tokens(length, batch=2)], dim=1) for length in (70, 9, 1, 33)]
    with openattn.apply(model, budget=0.2):
        indexes = [openattn.index(model, documents, documents != 0) for _ in questions]
        alone = [generate(model, question, cache=own) for question, own in zip(questions, indexes, strict=True)]
        with mock.patch.object(TwoLevelIndex, "build", side_effect=AssertionError):
            for question, expected in zip(questions[::-1], alone[::-1], strict=True):
                assert torch.equal(generate(model, question, cache=indexes[0]), expected)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_sparse_question_is_read_as_if_one_token_at_a_time(model, document, preset):
    question = tokens(170)  # It outgrows the clusters on the way.
    with openattn.apply(model, budget=0.1, preset=preset):
        keywords = with_cache(model, openattn.index(model, document))
        expected = torch.cat([model(token, **keywords).logits for token in question.split(1, dim=1)], dim=1)
        dense = model(question, **with_cache(model, openattn.index(model, document))).logits
    with openattn.apply(model, budget=0.1, preset=preset, sparse_questions=True) as run:
        found = model(question, **with_cache(model, openattn.index(model, document))).logits
    assert (found - expected).abs().amax(-1).quantile(0.9) < 1e-3 < error(found, dense)  # But for the odd near tie.
    assert (run.report().sparse_calls, run.report().dense_reasons) == (2 * 170, {"prefill": 2})


def test_a_drafts_check_stays_dense_after_a_sparse_question(model, document):
    question = torch.cat([document, document[:, 100:120]], dim=1)
    with openattn.apply(model, budget=0.1, sparse_questions=True) as run:
        cache = openattn.index(model, document)
        generate(model, question, 12, cache, prompt_lookup_num_tokens=3)
    assert run.report().sparse_calls >= 2 * 20
    assert run.report().dense_reasons["prefill"] > 2


def test_sparse_questions_of_unequal_length_share_a_batch(model, document):
    inputs = asked(document).repeat(2, 1)
    mask = torch.ones_like(inputs)
    mask[1, 300:307] = 0
    with openattn.apply(model, budget=0.1, sparse_questions=True):
        found = generate(model, inputs, 3, openattn.index(model, document), attention_mask=mask)
        alone = generate(model, inputs[:1], 3, openattn.index(model, document))
    torch.testing.assert_close(found[:1], alone, rtol=1e-3, atol=1e-3)
    assert found.isfinite().all()


@pytest.mark.parametrize(("preset", "budget"), [("default", 0.1), ("default", 0.3), ("paper", 0.1)])
def test_a_loaded_index_answers_as_a_new_one_with_no_second_prefill(model, document, saved, preset, budget):
    question, lengths = asked(document), []
    with openattn.apply(model, budget=0.1, preset=preset):
        openattn.index(model, document).save(saved, overwrite=True)
    with openattn.apply(model, budget=budget, preset=preset):
        expected = generate(model, question, 3, openattn.index(model, document))
        model.model.embed_tokens.register_forward_hook(lambda module, args, output: lengths.append(output.shape[1]))
        cache = openattn.OpenAttentionCache.load(saved, model)
        codebook = cache.kv.fits()[0].codebook
        assert torch.equal(generate(model, question, 3, cache), expected)
    assert lengths == [len(document.unique()), 16, 20, 1, 1]  # The first two check that the keys are this model's.
    assert (cache.kv.fits()[0].codebook is codebook) == (budget == 0.1)


@pytest.mark.parametrize("case", ["question", "document alone", "merged ending", "second turn", "two questions"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}, {"prefill_chunk_size": 8}])
def test_at_a_budget_of_one_any_input_that_follows_the_document_gets_the_stock_answer(model, document, case, options):
    if case == "two questions" and "prompt_lookup_num_tokens" in options:
        pytest.skip("transformers assists only one sequence at a time")
    with openattn.apply(model, budget=1.0):
        cache = openattn.index(model, document)
        first = model.generate(asked(document), max_new_tokens=4, num_beams=3, **with_cache(model, cache))
        inputs = {
            "question": asked(document),
            "document alone": document,
            "merged ending": asked(document[:, :-3]),
            "second turn": asked(first),
            "two questions": torch.cat([asked(document), asked(document)]),
        }[case]
        found = model.generate(inputs, max_new_tokens=5, **options, **with_cache(model, cache))
    assert torch.equal(found, model.generate(inputs, max_new_tokens=5, **options))


def test_another_document_is_refused_and_the_index_is_kept(model, document):
    other = asked(document)
    other[0, 150] = 1
    with openattn.apply(model, budget=0.1):
        cache = openattn.index(model, document)
        for inputs in (other, tokens(20)):
            with pytest.raises(ValueError, match="does not begin with the indexed document"):
                generate(model, inputs, cache=cache)
    assert torch.equal(cache.token_ids, document)


def test_an_index_needs_the_plugin(model, document, saved):
    with pytest.raises(ValueError, match="inside `openattn"):
        openattn.index(model, document)
    with pytest.raises(ValueError, match="inside `openattn"):
        generate(model, asked(document), cache=openattn.OpenAttentionCache.load(saved, model))


def test_an_index_of_another_model_is_refused(model, document, saved):
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(init_lora_weights=False, lora_alpha=32))
    rescaled = copy.deepcopy(model)
    rescaled.model.rotary_emb.inv_freq /= 4
    others = [(llama(), "other weights"), (llama(layers=3), "layers 2"), (adapted, "LoRA"), (rescaled, "rotary")]
    for other, message in others:
        with pytest.raises(ValueError, match=message):
            openattn.OpenAttentionCache.load(saved, other)
    cache, other = openattn.OpenAttentionCache.load(saved, model), llama()
    with openattn.apply(other), pytest.raises(ValueError, match="other weights"):
        generate(other, asked(document), cache=cache)


@pytest.mark.parametrize("change", ["disabled", "merged", "added"])
def test_an_index_in_memory_is_refused_once_a_lora_has_changed_its_rows(model, document, change):
    config, question = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=32), asked(document)
    adapted = model if change == "added" else peft.get_peft_model(model, config)
    with openattn.apply(adapted, budget=0.1):
        cache = openattn.index(adapted, document)
        expected = generate(adapted, question, 1, cache)
        if change == "merged":  # The rows are the same.
            assert error(generate(adapted.merge_and_unload(), question, 1, cache), expected) < 1e-3
            return
        adapted = peft.get_peft_model(model, config) if change == "added" else adapted
        changed = adapted.disable_adapter() if change == "disabled" else nullcontext()
        with changed, pytest.raises(ValueError, match="another LoRA"):
            generate(adapted, question, 1, cache)


def test_an_index_loads_into_another_dtype(model, document, saved):
    question = asked(document)
    expected = generate(model, question, 1)
    with openattn.apply(model.bfloat16(), budget=0.1) as run:
        found = generate(model, question, 2, openattn.OpenAttentionCache.load(saved, model))
    assert error(found[:, :1], expected) < 0.1
    assert run.report().sparse_calls == 2


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("layers.1.keys", lambda x: x[:, :, 1:], "no layers.1.keys of shape"),
        ("layers.0.centres", lambda x: x * torch.nan, "not finite"),
        ("token_ids", lambda x: x + 97, "vocabulary"),
    ],
)
def test_a_damaged_index_is_refused(model, saved, name, damage, message):
    tensors, bad = load_file(saved), saved.with_name("bad.safetensors")
    save_artifact(bad, load_header(saved, IndexHeader), tensors | {name: damage(tensors[name])}, overwrite=False)
    with pytest.raises(ValueError, match=message):
        openattn.OpenAttentionCache.load(bad, model)


def test_the_geometry_is_the_moment_of_the_queries_before_their_position(model, document, tmp_path):
    prompts, outputs = [tokens(256), tokens(128)], []
    with model.model.layers[1].self_attn.q_proj.register_forward_hook(lambda *call: outputs.append(call[2][0])):
        openattn.calibrate(model, prompts).save(tmp_path / "geometry.safetensors")
    queries = torch.cat(outputs).unflatten(1, (4, 16)).transpose(0, 1)
    geometry = openattn.Geometry.load(tmp_path / "geometry.safetensors")
    assert error(geometry.moments[1], queries.mT @ queries / 384) < 1e-5

    def answer(**options):
        with openattn.apply(model, budget=0.1, **options):
            return generate(model, document)

    assert not torch.equal(answer(geometry=tmp_path / "geometry.safetensors"), answer())
    with pytest.raises(ValueError, match="other weights"):
        openattn.apply(llama(), geometry=geometry)


def test_the_same_question_again_gets_the_same_answer(model, document):
    question = asked(document)
    with openattn.apply(model, budget=0.1):
        cache = openattn.index(model, document)
        torch.testing.assert_close(*(generate(model, question, cache=cache) for _ in range(2)), rtol=0, atol=1e-4)


def test_clusters_that_needed_a_questions_rows_go_with_the_question(model, document):
    first, second = asked(document, 60), asked(document, 60)
    with openattn.apply(model, budget=0.05):  # It takes 320 rows.
        cache = openattn.index(model, document)
        generate(model, first, cache=cache)
        alone = generate(model, second, cache=openattn.index(model, document))
        assert torch.equal(generate(model, second, cache=cache), alone)


def test_an_index_works_in_a_model_that_was_saved_with_the_cache_off(document):
    model, question = llama(use_cache=False), asked(document)
    with openattn.apply(model, budget=1.0):
        found = generate(model, question, cache=openattn.index(model, document))
    torch.testing.assert_close(found, generate(model, question), rtol=0, atol=1e-4)


def test_rows_that_came_as_embeddings_are_kept_as_in_stock(model, document):
    soft, question = model.model.embed_tokens(document) + 0.3, asked(document)

    def answer():
        return generate(model, question, cache=cache_of(model, model(inputs_embeds=soft)))

    with openattn.apply(model, budget=1.0):
        found = answer()
        with pytest.raises(ValueError, match="no inputs_embeds"):
            generate(model, None, cache=openattn.index(model, document), inputs_embeds=soft)
    torch.testing.assert_close(found, answer(), rtol=0, atol=1e-4)


def test_threads_that_share_an_index_each_get_their_own_answer(model, document):
    questions = [asked(document, length) for length in range(5, 13)]
    with openattn.apply(model, budget=0.1), ThreadPoolExecutor(4) as threads:
        ask = partial(generate, model, cache=openattn.index(model, document))
        torch.testing.assert_close(list(threads.map(ask, questions)), list(map(ask, questions)), rtol=0, atol=1e-4)


def test_an_index_outlives_a_change_of_dtype_that_it_refuses(model, document, tmp_path):
    with openattn.apply(model, budget=0.1):
        cache = openattn.index(model, document)
        with pytest.raises(ValueError, match=r"now computes in torch\.bfloat16"):
            generate(model.bfloat16(), asked(document), cache=cache)
        cache.save(tmp_path / "index")
    assert torch.equal(openattn.OpenAttentionCache.load(tmp_path / "index", model).token_ids, document)


def test_an_index_comes_before_the_kind_of_cache_that_a_model_was_saved_with(model, document):
    model.generation_config.cache_implementation = "static"
    with openattn.apply(model, budget=0.1) as run:
        generate(model, asked(document), cache=openattn.index(model, document))
    assert run.report().sparse_calls == 10


def test_new_tokens_alone_follow_beams_and_a_short_mask_cuts_no_document(model, document):
    question = asked(document)
    with openattn.apply(model, budget=1.0):
        cache = openattn.index(model, document)
        generate(model, question, cache=cache, num_beams=2)
        with pytest.raises(ValueError, match="covers 80 tokens"):
            generate(model, question[:, 300:], cache=cache, attention_mask=torch.ones(1, 100))
        found = generate(model, question[:, 300:], cache=cache, attention_mask=torch.ones_like(question))
    torch.testing.assert_close(found, generate(model, question), rtol=0, atol=1e-4)


def test_new_tokens_alone_with_a_longer_mask_and_padding_before_a_question(model, document):
    questions, mask = tokens(9, 2), torch.ones(2, 309, dtype=torch.int64)
    mask[1, 300:304] = 0
    with openattn.apply(model, budget=1.0):
        cache = openattn.index(model, document)
        generate(model, asked(document), cache=cache)
        new_alone = generate(model, questions[:1], cache=cache, attention_mask=mask[:1])
        batch = generate(model, torch.cat([document.expand(2, -1), questions], 1), cache=cache, attention_mask=mask)
    first, second = (generate(model, torch.cat([document, own], 1)) for own in (questions[:1], questions[1:, 4:]))
    torch.testing.assert_close(torch.cat([new_alone, batch]), torch.cat([first, first, second]), rtol=0, atol=1e-4)


def test_no_document_of_a_batch_is_dropped(model):
    documents = tokens(300, 2)
    with openattn.apply(model, budget=0.1):
        cache = openattn.index(model, documents)
        with pytest.raises(ValueError, match="several documents"):
            generate(model, asked(documents[:1]), cache=cache)
    assert torch.equal(cache.token_ids, documents)


def test_an_index_keeps_its_geometry_until_it_is_given_another(model, document, saved):
    geometry, question = openattn.calibrate(model, [tokens(64)]), asked(document)
    with openattn.apply(model, budget=0.1, geometry=geometry):
        cache = openattn.index(model, document)
        expected = generate(model, question, cache=copy.deepcopy(cache))
        assert torch.equal(generate(model, question, cache=openattn.OpenAttentionCache.load(saved, model)), expected)
    with openattn.apply(model, budget=0.1):
        assert torch.equal(generate(model, question, cache=cache), expected)


@pytest.mark.parametrize(("ids", "message"), [("text", "not a str"), ([], "Give token ids"), ([5, 97], "vocabulary")])
def test_what_is_not_token_ids_is_refused(model, ids, message):
    with openattn.apply(model), pytest.raises(ValueError, match=message):
        openattn.index(model, ids)


@pytest.mark.parametrize("route", ["new tokens alone", "crop"])
@pytest.mark.parametrize("first_use", ["merged ending", "swapped", "masked", "custom mask"])
def test_a_question_that_leaves_its_document_out_finds_that_document_as_it_was_indexed(model, first_use, route):
    inputs = tokens(305, 2)
    hiding = (torch.arange(303) % 301 % 150 != 20).expand(2, -1)
    with openattn.apply(model, budget=1.0):
        cache = openattn.index(model, inputs[:, :300])
        if first_use in ("merged ending", "swapped"):
            generate(
                model,
                inputs.flip(0) if first_use == "swapped" else torch.cat([inputs[:, :297], tokens(6, 2)], 1),
                2,
                cache,
            )
        else:
            mask = hiding if first_use == "masked" else hiding[:, None, None].expand(-1, 1, 3, -1)
            model(inputs[:, 300:303], mask, **with_cache(model, cache))
        if route == "crop":
            cache.crop(300)
            inputs = inputs if torch.equal(cache.token_ids, inputs[:, :300]) else inputs.flip(0)
            found = model(inputs[:, 300:], **with_cache(model, cache)).logits[:, -1:]
        else:
            found = generate(model, inputs[:, 300:], 1, cache, attention_mask=torch.ones_like(inputs))
    torch.testing.assert_close(found, generate(model, inputs, 1), rtol=0, atol=1e-4)


def test_a_padded_document_goes_on_in_a_forward_loop_at_the_right_positions(model):
    inputs, mask = tokens(305, 2), (torch.arange(305) >= torch.tensor([[0], [30]])).long()
    with openattn.apply(model, budget=1.0):
        cache = openattn.index(model, inputs[:, :300].tolist(), mask[:, :300].tolist())
        found = model(inputs[:, 300:], mask, **with_cache(model, cache)).logits
    torch.testing.assert_close(found, model(inputs, mask).logits[:, 300:], rtol=0, atol=1e-4)


def test_a_copy_that_was_made_in_inference_mode_works_outside_it(model, document):
    question = asked(document)
    with openattn.apply(model, budget=0.1):
        cache = openattn.index(model, document)
        with torch.inference_mode():
            duplicate = copy.deepcopy(cache)
        assert torch.equal(generate(model, question, cache=duplicate), generate(model, question, cache=cache))
