"""An index is used only with the weights and the RoPE that made it, in a file and in memory."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import openattn_plugin as openattn
from openattn_plugin.kv_cache.index_file import read_header
from tests.openattn.tiny import generate, llama, tokens, with_cache
from tests.support import error

ROPES = {
    "default": {"rope_type": "default"},
    "other base": {"rope_type": "default", "rope_theta": 1.1e4},
    "linear": {"rope_type": "linear", "factor": 1.02},
    "yarn": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128},
    "scaled": {"rope_type": "yarn", "factor": 1.0, "attention_factor": 1.08, "original_max_position_embeddings": 128},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "longrope": {
        "rope_type": "longrope",
        "factor": 8.0,
        "original_max_position_embeddings": 128,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
    },
}


def with_rope(name, **options):
    """All have the same weights."""
    torch.manual_seed(1)
    length = 128 if name == "dynamic" else 1024
    return llama(max_position_embeddings=length, rope_parameters={"rope_theta": 1e4, **ROPES[name]}, **options)


def saved_index(model, document, path, version=2):
    with openattn.apply(model, budget=0.2):
        openattn.index(model, document).save(path)
    if version == 1:
        header = read_header(path).model_dump_json(exclude={"rope", "windows", "weights_digest"})
        save_file(
            {k: v.clone() for k, v in load_file(path).items()},
            path,
            {"kind": "index", "format_version": "1", "header": header},
        )
    return path


def answer(model, question, cache, **options):
    with openattn.apply(model, budget=1.0):
        return generate(model, question, 2, cache, **options)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("made_with", ROPES)
def test_a_file_loads_under_its_own_rope_and_no_other(made_with, version, tmp_path):
    question = tokens(310)
    path = saved_index(with_rope(made_with), question[:, :300], tmp_path / "index", version)
    for other in ROPES.keys() - {made_with}:
        with pytest.raises(ValueError, match="rotary scaling"):
            openattn.OpenAttentionCache.load(path, with_rope(other))
    model = with_rope(made_with)
    model(tokens(700))  # Dynamic scaling remembers this.
    found = answer(model, question, openattn.OpenAttentionCache.load(path, model))
    assert error(found, generate(with_rope(made_with), question, 2)) < 1e-4


@pytest.mark.parametrize("name", ["dynamic", "longrope"])
def test_a_question_that_changes_the_frequencies_gets_the_stock_answer_and_the_index_is_kept(name):
    model, question = with_rope(name), tokens(140)
    with openattn.apply(model, budget=1.0):
        cache = openattn.index(model, question[:, :120])
        with pytest.raises(ValueError, match="must be read again"):
            generate(model, question[:, 120:], cache=cache, attention_mask=torch.ones_like(question))
    for length in (140, 124):
        expected = generate(with_rope(name), question[:, :length], 2)
        assert error(answer(model, question[:, :length], cache), expected) < 1e-4


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("is_rounded_first", [False, True])
def test_keys_follow_frequencies_that_a_cast_has_rounded(is_rounded_first, version, tmp_path):
    exact, rounded, question = with_rope("default"), with_rope("default"), tokens(3010)
    rounded.model.rotary_emb.bfloat16().float()
    first, second = (rounded, exact) if is_rounded_first else (exact, rounded)
    cache = openattn.OpenAttentionCache.load(
        saved_index(first, question[:, :3000], tmp_path / "index", version), second
    )
    with openattn.apply(second, budget=1.0):
        assert error(cache.layers[0].keys, openattn.index(second, question[:, :3000]).layers[0].keys) < 1e-3


def test_a_file_is_refused_under_another_sliding_window(tmp_path):
    wide, narrow = (with_rope("default", model_type="mistral", sliding_window=window) for window in (None, 50))
    with pytest.raises(ValueError, match="sliding windows"):
        openattn.OpenAttentionCache.load(saved_index(wide, tokens(300), tmp_path / "index"), narrow)


def with_two_loras(modules=("k_proj", "v_proj"), alpha=32):
    config = peft.LoraConfig(lora_alpha=alpha, target_modules=modules, init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(llama(), config, adapter_name="one")
    model.add_adapter("two", copy.deepcopy(config))
    return model.eval()


def load_other_mlp(model, document):
    weights = model.state_dict()
    model.load_state_dict({name: 1.02 * x if "layers.0.mlp" in name else x for name, x in weights.items()})


def change_a_late_tokens_embedding(model, document):
    late = next(token for token in document[0].tolist() if token not in document[0, :16])
    model.get_input_embeddings().weight[late].neg_()


CHANGES = {
    "set_adapter": lambda model, document: model.set_adapter("two"),
    "disabled": lambda model, document: model.base_model.disable_adapter_layers(),
    "load_state_dict": load_other_mlp,
    "through data": lambda model, document: model.get_decoder().layers[0].mlp.up_proj.weight.data.mul_(1.1),
    "one embedding": change_a_late_tokens_embedding,
    "rope": lambda model, document: model.get_decoder().rotary_emb.inv_freq.mul_(0.99),
}


@pytest.mark.parametrize("route", ["generate", "forward", "decoder", "embeddings"])
@pytest.mark.parametrize("change", CHANGES)
def test_every_route_refuses_an_index_once_the_model_has_changed(change, route):
    model, question = with_two_loras(), tokens(307)
    with openattn.apply(model, budget=0.2), torch.no_grad():
        cache, new = openattn.index(model, question[:, :300]), question[:, 300:]
        ask = {
            "generate": lambda: generate(model, question, cache=cache),
            "forward": lambda: model(input_ids=new, **with_cache(model, cache)),
            "decoder": lambda: model.get_decoder()(new[:, :1], **with_cache(model, cache)),
            "embeddings": lambda: model(inputs_embeds=model.get_input_embeddings()(new), **with_cache(model, cache)),
        }[route]
        ask()
        CHANGES[change](model, question)
        with pytest.raises(ValueError, match="Index the document with this model"):
            ask()


@pytest.mark.parametrize("names", [["two"], ["__base__"], ["one", "two"], ["one"], ["one", "one"]])
def test_adapter_names_must_all_be_the_indexs_own(names):
    model, question = with_two_loras(), tokens(307).repeat(len(names), 1)
    with openattn.apply(model, budget=1.0):
        cache = openattn.index(model, question[0, :300])
    if set(names) == {"one"}:
        assert error(answer(model, question, cache, adapter_names=names), generate(model, question, 2)) < 1e-4
    else:
        with pytest.raises(ValueError, match="another LoRA"):
            answer(model, question, cache, adapter_names=names)


@pytest.mark.parametrize(("modules", "alpha"), [(["k_proj"], 32), (["down_proj"], 0.2)])
def test_a_second_model_takes_an_index_only_if_it_makes_the_same_keys(modules, alpha, tmp_path):
    adapted, question = with_two_loras(modules, alpha), tokens(307)
    base, merged = copy.deepcopy(adapted).unload(), copy.deepcopy(adapted).merge_and_unload()
    path = saved_index(adapted, question[:, :300], tmp_path / "index")
    cache = openattn.OpenAttentionCache.load(path, adapted)
    for refused in (lambda: answer(base, question, cache), lambda: openattn.OpenAttentionCache.load(path, base)):
        with pytest.raises(ValueError, match="another LoRA"):
            refused()
    for accepted in (cache, openattn.OpenAttentionCache.load(path, merged)):
        assert error(answer(merged, question, accepted), generate(merged, question, 2)) < 1e-4


def test_a_model_that_has_not_changed_is_not_probed():
    model, question, lengths = with_two_loras(), tokens(307), []
    with openattn.apply(model, budget=0.2):
        cache = openattn.index(model, question[:, :300])
        model.get_input_embeddings().register_forward_hook(lambda module, args, output: lengths.append(output.shape[1]))
        generate(model, question, 2, cache)
        model(input_ids=question[:, :1], **with_cache(model, cache))
    assert lengths == [7, 1, 1]
