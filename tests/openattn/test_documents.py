import copy

import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import openattn_plugin as openattn
from tests.openattn.tiny import generate, llama, tokens, with_cache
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


@pytest.mark.parametrize("budget", [0.1, 0.3])
def test_a_loaded_index_answers_as_a_new_one_with_no_second_prefill(model, document, saved, budget):
    question, lengths = asked(document), []
    with openattn.apply(model, budget=budget):
        expected = generate(model, question, 3, openattn.index(model, document))
        model.model.embed_tokens.register_forward_hook(lambda module, args, output: lengths.append(output.shape[1]))
        cache = openattn.OpenAttentionCache.load(saved, model)
        codebook = cache.layers[0].codebook
        assert torch.equal(generate(model, question, 3, cache), expected)
    assert lengths == [16, 20, 1, 1]  # The first checks that the keys are this model's.
    assert (cache.layers[0].codebook is codebook) == (budget == 0.1)


@pytest.mark.parametrize("case", ["question", "document alone", "merged ending", "second turn", "two questions"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}, {"prefill_chunk_size": 32}])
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
        ("layers.0.centroids", lambda x: x * torch.nan, "not finite"),
        ("token_ids", lambda x: x + 97, "vocabulary"),
    ],
)
def test_a_damaged_index_is_refused(model, saved, name, damage, message):
    tensors, bad = load_file(saved), saved.with_name("bad.safetensors")
    with safe_open(saved, "pt") as file:
        save_file(tensors | {name: damage(tensors[name]).contiguous()}, bad, file.metadata())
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
