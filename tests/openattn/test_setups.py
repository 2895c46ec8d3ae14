"""Sliding windows, offloading, several processes, and a long-lived one."""

import gc
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import openattn_plugin as openattn
from tests.openattn.tiny import cache_of, generate, llama, tokens
from tests.support import error, in_two_processes

_MIXED = {"use_sliding_window": True, "sliding_window": 20, "layers": 3}


@pytest.mark.parametrize(
    ("config", "sparse_layers"),
    [
        ({"model_type": "mistral", "sliding_window": 20}, 0),
        ({"model_type": "qwen2", **_MIXED, "max_window_layers": 1}, 1),
        ({"model_type": "qwen3", **_MIXED, "layer_types": ["sliding_attention", *["full_attention"] * 2]}, 2),
    ],
)
def test_a_layer_with_a_sliding_window_stays_stock(config, sparse_layers):
    model, prompts = llama(**config), tokens(300, 2)
    mask = {"attention_mask": (torch.arange(300) >= torch.tensor([[0], [290]])).long()}
    stock = generate(model, prompts, 14, **mask)
    with openattn.apply(model, budget=1.0):
        torch.testing.assert_close(
            generate(model, prompts, 14, prefill_chunk_size=64, **mask), stock, rtol=0, atol=1e-4
        )
    with openattn.apply(model, budget=0.3) as run:
        found = generate(model, prompts, 14, **mask)
        cache = openattn.index(model, prompts[0, :280])
        first, second = (generate(model, prompts[:1], cache=cache) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=1e-4)
    torch.testing.assert_close(found[1], stock[1], rtol=0, atol=1e-4)  # It is short enough to be read whole.
    assert (error(found[0], stock[0]) > 1e-3) == bool(sparse_layers)
    assert run.report().sparse_calls == 23 * sparse_layers
    assert run.report().dense_reasons["the layer has a sliding window"] == 23 * (
        len(model.model.layers) - sparse_layers
    )


def test_a_device_map_with_an_offloaded_layer_changes_nothing(tmp_path):
    model, prompt = llama(), tokens(300)
    model.save_pretrained(tmp_path / "model")
    kept = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    places = {
        "device_map": dict.fromkeys(kept, "cpu") | {"model.layers.1": "disk"},
        "offload_folder": tmp_path / "disk",
    }
    spread = AutoModelForCausalLM.from_pretrained(tmp_path / "model", **places)
    with openattn.apply(model, budget=0.1), openattn.apply(spread, budget=0.1) as run:
        openattn.index(model, prompt[0, :280]).save(tmp_path / "index")
        found, expected = (
            generate(own, prompt, cache=openattn.OpenAttentionCache.load(tmp_path / "index", own))
            for own in (spread, model)
        )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert run.report().sparse_calls == 10


def check_tensor_parallelism(folder):
    torch.manual_seed(0)
    prompt, passages = tokens(300), [tokens(50)[0]]
    alone, shared = (AutoModelForCausalLM.from_pretrained(folder, **plan) for plan in ({}, {"tp_plan": "auto"}))
    for preset, geometry in (("default", openattn.calibrate(alone, passages)), ("paper", None)):
        with openattn.apply(alone, 0.1, geometry, preset), openattn.apply(shared, 0.1, geometry, preset) as run:
            torch.testing.assert_close(generate(shared, prompt), generate(alone, prompt), rtol=0, atol=1e-3)
            cache, whole = (openattn.index(model, prompt[0, :280]) for model in (shared, alone))
        assert (run.report().sparse_calls, cache.layers[0].keys.shape[1]) == (10, 1)
    long_prompt, sparse = tokens(900), {"prefill": "sparse", "prefill_density": 0.5}
    with openattn.apply(alone, 1.0, **sparse), openattn.apply(shared, 1.0, **sparse) as run:
        torch.testing.assert_close(generate(shared, long_prompt, 1), generate(alone, long_prompt, 1), rtol=0, atol=1e-3)
    assert run.report().prefill_density < 0.9
    file = f"{folder}/index{dist.get_rank()}"
    with pytest.raises(ValueError, match="tensor parallelism"):
        cache.save(file)
    whole.save(file)
    with pytest.raises(ValueError, match="tensor parallelism"):
        openattn.OpenAttentionCache.load(file, shared)
    with pytest.raises(ValueError, match="tensor parallelism"):
        openattn.calibrate(shared, passages)


def test_tensor_parallelism_gives_the_one_process_result(tmp_path):
    llama(vocab_size=98).save_pretrained(tmp_path)
    in_two_processes("tests.openattn.test_setups", tmp_path)


def test_200_rounds_leave_nothing_behind():
    model, prompt, caches = llama(layers=1), tokens(100), []
    attributes = [set(vars(module)) for module in model.modules()]
    for _ in range(200):
        with openattn.apply(model, budget=0.3, lloyd_rounds=0):
            output = model.generate(prompt, max_new_tokens=2, return_dict_in_generate=True)
        caches.append(weakref.ref(cache_of(model, output)))
    del output
    gc.collect()
    assert not any(cache() for cache in caches)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert not model.model._forward_pre_hooks


if __name__ == "__main__":
    check_tensor_parallelism(sys.argv[1])
    dist.destroy_process_group()
