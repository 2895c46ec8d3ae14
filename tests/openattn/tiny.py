"""Real transformers classes with few, random weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from openattn_plugin.integrations.transformers.adapter import Adapter


def llama(model_type="llama", kv_heads=2, head_dim=16, layers=2, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 97, "head_dim": head_dim}
    heads = {"num_attention_heads": 4, "num_key_value_heads": kv_heads, "num_hidden_layers": layers}
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = AutoConfig.for_model(model_type, **{**sizes, **heads, **tokens, "initializer_range": 0.2, **options})
    return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def tokens(length, batch=1):
    return torch.randint(2, 97, (batch, length))


def with_cache(model, cache):
    return {Adapter(model).cache_keyword: cache}


def cache_of(model, output):
    return output[Adapter(model).cache_keyword]


def forced(ids, scores):
    """A logits processor that fixes the tokens, so that a near tie can't part two answers."""
    return scores.index_fill(1, ids.new_tensor([ids.shape[1] % 90 + 2]), 1e4)


def generate(model, token_ids, new_tokens=6, cache=None, **options):
    """The logits of the new tokens: (sequences, new tokens, vocabulary)."""
    options |= {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": new_tokens}
    output = model.generate(token_ids, **options, **({} if cache is None else with_cache(model, cache)))
    return torch.stack(output.logits, dim=1)
