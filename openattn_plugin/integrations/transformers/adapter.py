"""All that the plugin knows of a transformers model."""

import inspect
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedModel

from openattn_plugin.kv_cache.index_file import Destination
from openattn_plugin.kv_cache.origin import Origin, Rope
from sparseattn_core.errors import UnsupportedError
from sparseattn_core.fingerprint import Fingerprint
from sparseattn_core.weights import Stamp, stamp_of

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
CACHE_KEYWORDS = ("cache", "past_key_values")  # transformers 5.27 takes both, and 5.17 only the second.


def require_supported(config: Any) -> None:
    if config.model_type not in _MODEL_TYPES:
        raise UnsupportedError(f"{config.model_type} models are not supported. Use one of: {', '.join(_MODEL_TYPES)}.")


def given_cache(keywords: dict[str, Any]) -> Any:
    return next((keywords[name] for name in CACHE_KEYWORDS if keywords.get(name) is not None), None)


def empty_like_output(module: nn.Module) -> Tensor:
    """An empty tensor of the device and dtype that a module computes in, even if it is offloaded."""
    with align_module_device(module):
        return next(module.parameters()).new_empty(0)


class Adapter:
    """The parts of a decoder-only model, which may be wrapped by peft or `torch.compile`."""

    def __init__(self, wrapped: Any) -> None:
        modules = wrapped.modules() if hasattr(wrapped, "modules") else ()
        self.model: Any = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
        if self.model is None:
            raise UnsupportedError(f"{type(wrapped).__name__} is not a transformers model. Give the model itself.")
        require_supported(self.model.config)
        if getattr(getattr(wrapped, "active_peft_config", None), "peft_type", None) == "PREFIX_TUNING":
            raise UnsupportedError("Prefix tuning is not supported, since peft fills a cache of its own.")
        if (getattr(getattr(self.model.config, "distributed_config", None), "pp_size", None) or 1) > 1:
            raise UnsupportedError("Pipeline parallelism is not supported. Use tensor parallelism or a device_map.")
        self.decoder = self.model.base_model
        self.attentions = [layer.self_attn for layer in self.decoder.layers]
        # Qwen's attention modules know their own window. Mistral's all have the config's, and Llama's none.
        shared = self.model.config.sliding_window if self.model.config.model_type == "mistral" else None
        self.windows: list[int | None] = [getattr(module, "sliding_window", shared) for module in self.attentions]
        self.parameter_names = list(inspect.signature(type(self.decoder).forward).parameters)[1:]
        self.cache_keyword = next(name for name in CACHE_KEYWORDS if name in self.parameter_names)

    @property
    def frequencies(self) -> Tensor:
        return self.decoder.rotary_emb.inv_freq

    @property
    def num_layers(self) -> int:
        """Those that run. Early-exit drafting lowers it for a while."""
        return min(self.decoder.config.num_hidden_layers, len(self.attentions))

    @property
    def has_length_dependent_rope(self) -> bool:
        return "dynamic" in (kind := self.decoder.rotary_emb.rope_type) or kind == "longrope"

    def rope(self, seq_len: int, rounded_to: torch.dtype | None = None) -> Rope:
        """The RoPE that the model gives an input of this length. With a dtype, what its config gives in that dtype."""
        rotary = self.decoder.rotary_emb
        if rounded_to or self.has_length_dependent_rope:
            with torch.device("cpu"):
                rotary = type(rotary)(rotary.config).to(rounded_to or rotary.original_inv_freq.dtype)
                rotary(torch.empty(0), torch.tensor([[seq_len - 1]]))
        return Rope(frequencies=rotary.inv_freq.tolist(), scaling=float(rotary.attention_scaling), seq_len=seq_len)

    def reset_rope(self) -> None:
        """Dynamic scaling keeps the frequencies of the longest input since the last short one."""
        if self.has_length_dependent_rope:
            self.decoder.rotary_emb(self.frequencies, self.frequencies.new_zeros(1, 1, dtype=torch.int64))

    def first_keys_and_values(self, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's, before RoPE: (batch, KV heads, tokens, head dim)."""
        attention = self.attentions[0]
        hidden = self.decoder.layers[0].input_layernorm(self.decoder.embed_tokens(token_ids))
        keys, values = (x(hidden).unflatten(-1, (-1, attention.head_dim)) for x in (attention.k_proj, attention.v_proj))
        keys = attention.k_norm(keys) if hasattr(attention, "k_norm") else keys
        return keys.transpose(1, 2), values.transpose(1, 2)

    @property
    def is_tensor_parallel(self) -> bool:
        return (self.model.tp_size or 1) > 1

    def local_heads(self) -> slice:
        """The query heads that this process has."""
        if not self.is_tensor_parallel:
            return slice(None)
        mesh, share = self.model._device_mesh, self.model.config.num_attention_heads // self.model.tp_size
        rank = mesh.get_local_rank("tp" if mesh.ndim > 1 else None)
        return slice(rank * share, (rank + 1) * share)

    def require_all_heads(self, action: str) -> None:
        if self.is_tensor_parallel:
            raise UnsupportedError(f"Under tensor parallelism a process has only some heads, and can't {action}.")

    def fingerprint(self) -> Fingerprint:
        config = self.model.config
        architecture = {
            "type": config.model_type,
            "layers": len(self.attentions),
            "heads": config.num_attention_heads,
            "KV heads": config.num_key_value_heads,
            "head size": self.attentions[0].head_dim,
        }
        modules = [self.decoder.embed_tokens, *(layer.input_layernorm for layer in self.decoder.layers)]
        return Fingerprint.of(architecture, ((module, "weight") for module in modules))

    def origin(self) -> Origin:
        return Origin(self.fingerprint(), self.model.config.name_or_path, tuple(self.windows))

    def stamp(self) -> Stamp:
        rotary = self.decoder.rotary_emb
        frequencies = rotary.original_inv_freq if self.has_length_dependent_rope else rotary.inv_freq
        rope = tuple(frequencies.tolist()), rotary.attention_scaling, str(rotary.config.rope_parameters)
        return stamp_of(self.decoder, rope)

    def destination(self) -> Destination:
        like_layers = [empty_like_output(layer.input_layernorm) for layer in self.decoder.layers]
        like_embeddings = empty_like_output(self.decoder.embed_tokens)
        return Destination(self.origin(), self.model.config.vocab_size, like_embeddings, like_layers)
