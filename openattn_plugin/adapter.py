"""All that the plugin knows of a transformers model."""

import inspect
from typing import Any

from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedModel

from sparseattn_core.errors import UnsupportedError
from sparseattn_core.fingerprint import Fingerprint

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
CACHE_KEYWORDS = ("cache", "past_key_values")  # transformers 5.27 takes both, and 5.17 only the second.


def require_supported(config: Any) -> None:
    if config.model_type not in _MODEL_TYPES:
        raise UnsupportedError(f"{config.model_type} models are not supported. Use one of: {', '.join(_MODEL_TYPES)}.")
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if getattr(config, "sliding_window", None) and "sliding_attention" in layer_types:
        raise UnsupportedError("Sliding-window attention is not supported. Use a model with full attention.")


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
        self.decoder = self.model.base_model
        self.attentions = [layer.self_attn for layer in self.decoder.layers]
        self.parameter_names = list(inspect.signature(type(self.decoder).forward).parameters)[1:]
        self.cache_keyword = next(name for name in CACHE_KEYWORDS if name in self.parameter_names)

    @property
    def frequencies(self) -> Tensor:
        return self.decoder.rotary_emb.inv_freq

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
