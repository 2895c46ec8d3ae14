"""`attn_implementation="openattention"` is `apply(model)` with its defaults."""

import copy
import subprocess
import sys
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma2Config

import openattn_plugin as openattn
from tests.openattn.tiny import cache_of, generate, llama, tokens


@pytest.fixture(autouse=True)
def _sparse_pays_anywhere():
    with mock.patch("openattn_plugin.attention.planner.reason_to_stay_dense", return_value=None):
        yield


@pytest.mark.parametrize("route", ["from_pretrained", "set_attn_implementation", "copy"])
def test_it_decodes_as_apply_does_until_another_is_set(route, tmp_path):
    stock, prompts = llama(), tokens(2800, 2)
    mask = {"attention_mask": (torch.arange(2800) >= torch.tensor([[0], [300]])).long()}
    dense = generate(stock, prompts, 3, **mask)
    stock.save_pretrained(tmp_path)
    if route == "set_attn_implementation":
        (model := copy.deepcopy(stock)).set_attn_implementation("openattention")
    else:
        model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="openattention")
        model = copy.deepcopy(model) if route == "copy" else model
    with openattn.apply(stock):
        expected = generate(stock, prompts, 3, **mask)
    with openattn.apply(model, budget=1.0):
        torch.testing.assert_close(generate(model, prompts, 3, **mask), dense, rtol=0, atol=1e-4)
    torch.testing.assert_close(generate(model, prompts, 3, **mask), expected)
    assert not torch.allclose(expected, dense, atol=1e-3)
    assert isinstance(cache_of(model, model(prompts[:, :9])), openattn.OpenAttentionCache)
    assert openattn.index(model, prompts[0]).get_seq_length() == 2800
    model.set_attn_implementation("sdpa")
    torch.testing.assert_close(generate(model, prompts, 3, **mask), dense, rtol=0, atol=1e-4)


def test_a_model_that_is_not_supported_is_refused_as_it_loads():
    with pytest.raises(ValueError, match="cap on the attention's logits"):
        AutoModelForCausalLM.from_config(Gemma2Config(num_hidden_layers=1), attn_implementation="openattention")


@pytest.mark.parametrize("imports", ["openattn_plugin, transformers", "transformers.modeling_utils, openattn_plugin"])
def test_importing_the_package_is_enough(imports, tmp_path):
    llama().save_pretrained(tmp_path)
    code = f"""
import {imports}, torch
model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r}, attn_implementation="openattention")
print(*(type(x).__name__ for x in model(torch.tensor([[5, 6]])).values()))
"""
    assert "OpenAttentionCache" in subprocess.check_output([sys.executable, "-c", code], text=True)
