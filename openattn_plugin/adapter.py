"""All that the plugin knows of a transformers model."""

import functools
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
        self.windows: list[int | None] = [getattr(own, "sliding_window", shared) for own in self.attentions]
        self.parameter_names = list(inspect.signature(type(self.decoder).forward).parameters)[1:]
        self.cache_keyword = next(name for name in CACHE_KEYWORDS if name in self.parameter_names)

    @property
    def frequencies(self) -> Tensor:
        return self.decoder.rotary_emb.inv_freq

    @property
    def is_tensor_parallel(self) -> bool:
        return (self.model.tp_size or 1) > 1

    @functools.cached_property
    def own_heads(self) -> slice:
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
