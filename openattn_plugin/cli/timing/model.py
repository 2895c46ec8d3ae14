"""Llama-3.1-8B's shape with random weights, and caches that hold a workload as its prompt."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from openattn_plugin.cli.timing.workload import HEAD_DIM, HEADS, KV_HEADS, STEPS, Workload
from openattn_plugin.cluster_index.rope import Rotation, rotate
from openattn_plugin.integrations.transformers.cache import OpenAttentionCache
from openattn_plugin.kv_cache.cache import KVCache, LayerCache
from openattn_plugin.kv_cache.history import TokenHistory
from openattn_plugin.kv_cache.state import CacheState

LLAMA_8B = {"num_hidden_layers": 32, "hidden_size": HEADS * HEAD_DIM, "intermediate_size": 14336, "vocab_size": 128256}
_CONSTANT_SHARE = 32  # The constant's part in a norm, in units of the other coordinates' size.


def fits_in_memory(batch: int, tokens: int, device: torch.device) -> bool:
    """16 GB of weights, and a cache with half as much again for its room to grow, its index and stock's copies."""
    vectors = LLAMA_8B["num_hidden_layers"] * batch * tokens * KV_HEADS
    return device.type == "cuda" and 17e9 + 1.5 * vectors * 4 * HEAD_DIM < torch.cuda.mem_get_info(device)[0]


def random_llama(device: torch.device, dtype: torch.dtype, **overrides: Any) -> Any:
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM}
    config = LlamaConfig(**{**LLAMA_8B, **heads, **overrides}, max_position_embeddings=2**20, eos_token_id=None)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)


def model_for(workload: Workload) -> Any:
    """Random queries would open clusters unlike trained ones, so each layer makes a recorded one, plus noise.

    The hidden state's first coordinate is a large constant, which every norm turns into 1, and the projections' first
    columns hold the recorded query, key and value.
    """
    model = random_llama(workload.device, workload.k.dtype)
    decoder, root_width = model.model, model.config.hidden_size**0.5
    decoder.rotary_emb.inv_freq.copy_(workload.frequencies)
    decoder.embed_tokens.weight.normal_()[:, 0] = _CONSTANT_SHARE * root_width
    for norm in (module for module in decoder.modules() if isinstance(module, type(decoder.norm))):
        norm.weight.fill_(_CONSTANT_SHARE)[0] = 1 / root_width
    for n, layer in enumerate(decoder.layers):
        attention, step = layer.self_attn, n % STEPS
        layer.mlp.down_proj.weight.div_(64)[0] = 0  # Small, since the norms no longer hold the others' size down.
        attention.o_proj.weight.div_(4)[0] = 0
        q, k, v = workload.inputs(step)
        q, k = (rotate(x, -workload.positions[step - STEPS, None], Rotation(workload.frequencies)) for x in (q, k))
        for projection, recorded in ((attention.q_proj, q), (attention.k_proj, k), (attention.v_proj, v)):
            projection.weight.div_(16)[:, 0] = recorded.flatten()
    return model


def prompt_ids(workload: Workload, batch: int) -> Tensor:
    """One token longer than the caches, since `generate()` must have something to read."""
    return workload.positions.new_ones(batch, workload.tokens + 1)


def fill_stock_cache(cache: Any, workload: Workload, batch: int, layers: int) -> Any:
    for n in range(layers):
        cache.update(*(x[:, :, :-STEPS].expand(batch, -1, -1, -1) for x in (workload.k, workload.v)), n)
    return cache


def our_cache(workload: Workload, batch: int, layers: int) -> OpenAttentionCache:
    layer, slots = workload.prefilled_layer(), [0] * batch
    history = TokenHistory.of(prompt_ids(workload, batch)[:, :-1], None)
    state = CacheState(history, queries=(layer.queries.select(slots),) * layers)
    return OpenAttentionCache(KVCache(state, [LayerCache(layer.storage.select(slots)) for _ in range(layers)]))
