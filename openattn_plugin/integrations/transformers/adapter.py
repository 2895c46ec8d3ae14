"""All that the plugin knows of a transformers model."""

import inspect
from functools import cached_property
from typing import Any

from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedModel

from openattn_plugin.cluster_index.rope import NO_ROTATION, Rotation
from openattn_plugin.integrations.transformers.features import refusal, require_supported
from openattn_plugin.integrations.transformers.model_rope import ModelRope
from openattn_plugin.integrations.transformers.trial import Behaviour, behaviour_of
from openattn_plugin.kv_cache.index_file import Destination
from openattn_plugin.kv_cache.origin import Origin, Rope
from sparseattn_core.errors import UnsupportedError
from sparseattn_core.fingerprint import Fingerprint
from sparseattn_core.weights import Stamp, stamp_of

CACHE_KEYWORDS = ("cache", "past_key_values")  # transformers 5.27 takes both, and 5.17 only the second.


def cache_keyword_of(module: nn.Module) -> str | None:
    return next((name for name in CACHE_KEYWORDS if name in inspect.signature(type(module).forward).parameters), None)


def given_cache(keywords: dict[str, Any]) -> Any:
    return next((keywords[name] for name in CACHE_KEYWORDS if keywords.get(name) is not None), None)


def empty_like_output(module: nn.Module) -> Tensor:
    """An empty tensor of the device and dtype that a module computes in, even if it is offloaded."""
    with align_module_device(module):
        return next(module.parameters()).new_empty(0)


class Adapter:
    """The parts of a language model, which may be wrapped by a vision model, peft or `torch.compile`.

    Layers are numbered among those that cache keys and values. Whatever concerns them needs the weights, for a trial.
    """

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
        self.decoder = self.model.get_decoder()
        if (cache_keyword := cache_keyword_of(self.decoder)) is None:
            raise refusal(self.model.config, "no cache of keys and values")
        self.cache_keyword, self.rope = cache_keyword, ModelRope(self.decoder)
        self.parameter_names = list(inspect.signature(type(self.decoder).forward).parameters)[1:]

    @property
    def is_wrapped(self) -> bool:
        """Whether the decoder is part of a larger model, which gives it embeddings."""
        return self.model.config.get_text_config(decoder=True) is not self.model.config

    @cached_property
    def behaviour(self) -> Behaviour:
        return behaviour_of(self.decoder, self.cache_keyword, lambda: self.like_embeddings().device)

    @cached_property
    def attentions(self) -> list[Any]:
        return [self.decoder.get_submodule(layer.name) for layer in self.behaviour.layers]

    @cached_property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(layer.window for layer in self.behaviour.layers)

    @cached_property
    def blocks(self) -> list[Any]:
        """Each layer's module in the decoder's list, with its attention, norms and feed-forward part."""
        paths = [layer.name.split(".") for layer in self.behaviour.layers]
        ends = [next((n + 1 for n, part in enumerate(path) if part.isdigit()), len(path)) for path in paths]
        return [self.decoder.get_submodule(".".join(path[:end])) for path, end in zip(paths, ends, strict=True)]

    @property
    def num_layers(self) -> int:
        """Those that run. Early-exit drafting lowers it for a while."""
        depth = self.decoder.config.num_hidden_layers
        return sum(layer.layer_idx < depth for layer in self.behaviour.layers)

    def rotation(self, layer: int, rope: Rope | None = None) -> Rotation:
        """With the model's frequencies as they are now, or with those of `rope`."""
        if (table := self.behaviour.layers[layer].rope_table) is None:
            return NO_ROTATION
        frequencies = self.rope.frequencies(table) if rope is None else self.rope.split(rope)[table]
        return Rotation(frequencies, self.behaviour.layers[layer].is_interleaved)

    def _norm(self, layer: int) -> nn.Module:
        """A module of the layer that LoRAs and quantisers leave alone, or the embeddings if it has none."""
        block = self.blocks[layer]
        norms = (x for x in block.children() if "Norm" in type(x).__name__ and getattr(x, "weight", None) is not None)
        first: Any = getattr(block, "input_layernorm", None)
        return first if getattr(first, "weight", None) is not None else next(norms, self.decoder.get_input_embeddings())

    def like_embeddings(self) -> Tensor:
        return empty_like_output(self.decoder.get_input_embeddings())

    def like_layer(self, layer: int) -> Tensor:
        return empty_like_output(self._norm(layer))

    def require_rewindable(self, action: str) -> None:
        if self.behaviour.has_recurrent_state:
            raise UnsupportedError(f"A recurrent layer's state can't be rewound, so this model can't {action}.")

    def require_equal_layers(self, action: str) -> None:
        if len({layer[2:5] for layer in self.behaviour.layers}) > 1:
            raise UnsupportedError(f"The layers differ in their heads, so this model can't {action}.")

    @property
    def is_tensor_parallel(self) -> bool:
        return (self.model.tp_size or 1) > 1

    def local_heads(self) -> slice:
        """The query heads that this process has."""
        if not self.is_tensor_parallel:
            return slice(None)
        mesh, share = self.model._device_mesh, self.decoder.config.num_attention_heads // self.model.tp_size
        rank = mesh.get_local_rank("tp" if mesh.ndim > 1 else None)
        return slice(rank * share, (rank + 1) * share)

    def require_all_heads(self, action: str) -> None:
        if self.is_tensor_parallel:
            raise UnsupportedError(f"Under tensor parallelism a process has only some heads, and can't {action}.")

    def fingerprint(self) -> Fingerprint:
        config, first = self.decoder.config, self.behaviour.layers[0]
        architecture = {
            "type": config.model_type,
            "layers": len(self.attentions),
            "heads": config.num_attention_heads if self.is_tensor_parallel else first.num_heads,
            "KV heads": config.num_key_value_heads if self.is_tensor_parallel else first.num_kv_heads,
            "head size": first.head_dim,
        }
        modules = [self.decoder.get_input_embeddings(), *map(self._norm, range(len(self.attentions)))]
        return Fingerprint.of(architecture, ((module, "weight") for module in modules))

    def origin(self) -> Origin:
        return Origin(self.fingerprint(), self.model.config.name_or_path, self.windows)

    def stamp(self) -> Stamp:
        return stamp_of(self.decoder, self.rope.stamp())

    def destination(self) -> Destination:
        like_layers = list(map(self.like_layer, range(len(self.attentions))))
        return Destination(self.origin(), self.decoder.config.vocab_size, self.like_embeddings(), like_layers)
