"""Finding out what a decoder's attention does, by running it on a few tokens.

Each sequence of the trial is the same single token, at another position. Such a token attends only to itself, so a
layer's keys differ only by their RoPE.
"""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from openattn_plugin.cluster_index.rope import Rotation, rotate
from openattn_plugin.integrations.transformers.features import config_feature, refusal
from openattn_plugin.integrations.transformers.model_rope import ModelRope
from openattn_plugin.integrations.transformers.routing import STEP_KEYWORD, attention_modules, route
from sparseattn_core.errors import UnsupportedError

_POSITIONS = 0, 1, 5, 14
_NOT_ROUTED = "attention that doesn't go through transformers' attention interface, with the decoder's keywords"


class ServedLayer(NamedTuple):
    """One that stores its keys and values in the cache, and attends to them."""

    name: str  # Of its attention module, within the decoder.
    layer_idx: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None
    rope_table: str | None  # None if the keys have no RoPE that we know.
    is_interleaved: bool


class Behaviour(NamedTuple):
    layers: list[ServedLayer]
    has_recurrent_state: bool  # As of linear attention, in the layers that aren't served.
    needs_cache: bool  # Whether its layers use the cache for more than each one's own keys and values.
    output_type: type


class _Call(NamedTuple):
    q: Tensor
    k: Tensor
    window: int | None


class _WatchedCache(DynamicCache):
    def __init__(self, config: Any) -> None:
        self.stored: dict[int, tuple[Tensor, Tensor]] = {}
        self.is_length_read = False
        super().__init__(config=config)

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.stored[layer_idx] = super().update(keys, values, layer_idx, *args, **kwargs)
        return self.stored[layer_idx]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self.is_length_read |= bool(self.stored)  # The decoder itself reads it before any layer runs.
        return super().get_seq_length(layer_idx)


class _Trial:
    def __init__(self, config: Any) -> None:
        self.config, self.cache, self.shares_keys = config, _WatchedCache(config), False
        self.calls: dict[Any, _Call] = {}

    def __call__(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **keywords: Any) -> Tensor:
        """In place of the attention function."""
        stored = self.cache.stored.get(module.layer_idx)
        if stored is None:
            self.shares_keys = True
        elif feature := self._feature(module, q, k, v, stored, mask, keywords):
            raise refusal(self.config, feature)
        else:
            # The stock cache drops what lies outside a window, which is all that some families do about theirs.
            window = keywords.get("sliding_window") or getattr(
                self.cache.layers[module.layer_idx], "sliding_window", None
            )
            self.calls[module] = _Call(q, k, window)
        return v.repeat_interleave(q.shape[1] // v.shape[1], dim=1).transpose(1, 2).contiguous()

    def _feature(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, stored: tuple[Tensor, Tensor], mask: Any, keywords: Any
    ) -> str | None:
        if module in self.calls:
            return "a layer that attends twice, as in differential attention"
        if k is not stored[0] or v is not stored[1]:
            return "keys or values that are changed after the cache, as in latent attention"
        if k.shape != v.shape:
            return "values of another size than the keys, as in latent attention"
        if keywords.get("is_causal") is False or getattr(module, "is_causal", True) is False:
            return "attention that isn't causal"
        if isinstance(mask, Tensor) and (~mask if mask.dtype == torch.bool else mask).any():
            return "a bias or a learned mask on the attention's logits"
        if not _is_plain_softmax(module, q, k, keywords):
            named = {"softcap": "a cap on the attention's logits", "s_aux": "learned attention sinks"}
            return next((x for name, x in named.items() if keywords.get(name) is not None), "a softmax of its own")
        return None


def _is_plain_softmax(module: Any, q: Tensor, k: Tensor, keywords: dict[str, Any]) -> bool:
    """Whether the family's own eager attention is. A cap shows on large logits, and a sink on small ones."""
    families = (sys.modules[cls.__module__] for cls in type(module).__mro__)
    eager = next(filter(None, (getattr(family, "eager_attention_forward", None) for family in families)), None)
    noise, scale = torch.Generator().manual_seed(0), keywords.get("scaling") or q.shape[3] ** -0.5
    q, k, v = (
        torch.randn(len(x), x.shape[1], length, x.shape[3], generator=noise, device="cpu", dtype=torch.float32).to(
            x.device
        )
        for x, length in ((q, 1), (k, 8), (k, 8))
    )
    q = q * torch.logspace(-1, 1.5, len(q), device=q.device).view(-1, 1, 1, 1) / (scale * q.shape[3] ** 0.5)
    with torch.autocast(q.device.type, enabled=False):
        expected = F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True).transpose(1, 2)
        found = expected if eager is None else eager(module, q, k, v, None, **keywords)[0]
    return bool((found - expected).norm() < 0.01 * expected.norm())


def _rope_of(k: Tensor, rope: ModelRope) -> tuple[str | None, bool]:
    """The table and the pairing that best explain a layer's keys. Only clusters depend on it, and no exact result."""
    keys, positions = k.float(), torch.tensor(_POSITIONS, device=k.device).view(-1, 1, 1)
    errors: dict[tuple[str | None, bool], float] = {(None, False): float((keys - keys[0]).norm())}
    for table in rope.tables:
        for is_interleaved in (False, True) if 2 * len(rope.frequencies(table)) <= k.shape[3] else ():
            rotated = rotate(keys[0], positions, Rotation(rope.frequencies(table), is_interleaved))
            errors[table, is_interleaved] = float((keys - rotated).norm())
    return min(errors, key=errors.__getitem__)


def _is_needed(hook: Any) -> bool:
    """These libraries move weights or exchange activations in hooks."""
    package = str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0]
    return package in ("accelerate", "compressed_tensors", "deepspeed", "diffusers", "peft", "torch", "transformers")


@contextmanager
def _ready_for_trial(decoder: Any) -> Iterator[None]:
    """Routed, in eval mode, and without the user's hooks, which would take the trial for a call of theirs."""
    with ExitStack() as undo:
        for module in attention_modules(decoder).values():
            undo.callback(route(module))
        for module in (module for module in decoder.modules() if module.training):
            undo.callback(setattr, module, "training", True)
            module.training = False
        for module, kind in product(decoder.modules(), ("_forward_pre_hooks", "_forward_hooks")):
            if hooks := getattr(module, kind):
                undo.callback(setattr, module, kind, hooks)
                setattr(module, kind, OrderedDict((key, x) for key, x in hooks.items() if _is_needed(x)))
        yield


@torch.no_grad()
def _try(decoder: Any, cache_keyword: str, device: torch.device) -> Behaviour:
    if feature := config_feature(config := decoder.config):
        raise refusal(config, feature)
    rope, positions = ModelRope(decoder), torch.tensor(_POSITIONS, device=device)[:, None]
    token_ids = torch.full_like(positions, config.vocab_size // 2)
    try:
        trial, fixed = _Trial(config), rope.decoder_with(rope.at(1))
        keywords = {cache_keyword: trial.cache, STEP_KEYWORD: trial, "use_cache": True, "output_attentions": False}
        with _ready_for_trial(decoder):
            fixed.training = False
            output = type(decoder).forward(fixed, input_ids=token_ids, position_ids=positions, **keywords)
    except (UnsupportedError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A model with a cache or inputs of its own fails in any way.
        raise refusal(config, f"a forward pass that fails on token ids and a plain cache: {error}") from error

    if not trial.cache.stored:
        raise refusal(config, "no layer that caches keys and values")
    used = trial.cache.layers[: max(trial.cache.stored) + 1]  # A pruned model has fewer layers than its config.
    with_keys = {n: layer for n, layer in enumerate(used) if isinstance(layer, CacheLayerMixin)}
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in with_keys.values()):
        raise refusal(config, "a layer that caches other state beside its keys and values")
    if [module.layer_idx for module in trial.calls] != list(with_keys):
        raise refusal(config, _NOT_ROUTED)
    names = {module: name for name, module in attention_modules(decoder).items()}
    layers = [
        ServedLayer(names[module], module.layer_idx, q.shape[1], k.shape[1], k.shape[3], window, *_rope_of(k, rope))
        for module, (q, k, window) in trial.calls.items()
    ]
    # Layers that borrow others' keys come last, and hold nothing.
    is_recurrent = any(hasattr(x, "conv_states") for x in trial.cache.layers) or max(with_keys) >= len(with_keys)
    return Behaviour(layers, is_recurrent, trial.shares_keys or trial.cache.is_length_read, type(output))


_KNOWN: weakref.WeakKeyDictionary[Any, tuple[object, Behaviour]] = weakref.WeakKeyDictionary()


def behaviour_of(decoder: Any, cache_keyword: str, find_device: Callable[[], torch.device]) -> Behaviour:
    """It raises if the plugin can't honour it. A decoder is tried again only if its layers or their windows change."""
    holders = decoder.config, *attention_modules(decoder).values()
    key = decoder.config.num_hidden_layers, [(id(x), getattr(x, "sliding_window", None)) for x in holders]
    if decoder not in _KNOWN or _KNOWN[decoder][0] != key:
        _KNOWN[decoder] = key, _try(decoder, cache_keyword, find_device())
    return _KNOWN[decoder][1]
