"""Telling whether an index's keys and values are what a model would make of its tokens now.

A fingerprint is not enough: it is made to survive LoRAs, quantisation and RoPE scaling, and keys don't. So the model
works out a few of them again, which is called a probe. In memory that happens only when the model's stamp has changed.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache

from openattn_plugin.cluster_index.rope import rotate
from openattn_plugin.integrations.transformers.adapter import Adapter
from openattn_plugin.kv_cache.cache import KVCache
from openattn_plugin.kv_cache.history import UNKNOWN_TOKEN
from openattn_plugin.kv_cache.origin import Origin, Rope
from sparseattn_core.errors import MismatchError
from sparseattn_core.precision import at_least_float32, product_dtype
from sparseattn_core.weights import Stamp

_PROBE_TOKENS = 16
# Relative errors. Rounding to bfloat16 moves SmolLM2's keys by 0.3% in the first layer, and by up to 3.9% in others.
_FIRST_LAYER_TOLERANCE, _SAME_WEIGHTS_TOLERANCE = 0.04, 0.1
_OTHER_ROPE = "{} was made with other RoPE frequencies or another rotary scaling. Index the document with this model."
_OTHER_WEIGHTS = (
    "{} holds other keys or values than this model makes, as with other weights, another LoRA, quantisation or rotary "
    "scaling. Index the document with this model."
)


class _Placement(NamedTuple):
    rope: Rope
    counts_padding: bool  # A plain forward call counts padding towards the positions, and `generate()` doesn't.

    def positions(self, valid_mask: Tensor) -> Tensor:
        return (valid_mask | self.counts_padding).cumsum(-1) - 1


def stamped_origin(adapter: Adapter, seq_len: int) -> Origin:
    """Of keys that the model has just made, for positions below `seq_len`."""
    stamp = adapter.stamp()
    return replace(
        adapter.origin(),
        rope=adapter.rope.at(seq_len),
        weights_digest=stamp.digest,
        stamp=stamp,
        rounding=_rounding(adapter),
    )


def require_same_model(cache: KVCache, adapter: Adapter) -> None:
    """For a cache whose origin has a stamp."""
    origin, document = cache.state.origin, cache.state.document
    assert origin is not None
    if (stamp := adapter.stamp()) == origin.stamp:
        return
    origin.fingerprint.require_same(adapter.fingerprint(), "The index", "Use it with the model that made it.")
    cache.require_dtype(0, adapter.like_layer(0).dtype)
    if origin.windows != adapter.windows:
        raise MismatchError("The index was made with other sliding windows. Index the document with this model.")
    if origin.rope and not origin.rope.is_close(adapter.rope.at(origin.rope.seq_len)):
        raise MismatchError(_OTHER_ROPE.format("The index"))
    valid_mask = cache.state.history.valid_mask[0]
    if document:  # A question may have overwritten its tail.
        length = document.tail_start if document.tail_start >= _PROBE_TOKENS else cache.length
        valid_mask = document.history.valid_mask[document.sources[0], :length]
    ropes = [origin.rope or adapter.rope.at(len(valid_mask))]
    _Probe(cache, valid_mask, adapter, stamp).match(ropes, _rounding_tolerance(origin, adapter), "The index")
    cache.set_origin(replace(origin, stamp=stamp, weights_digest=stamp.digest))


def accept_loaded(cache: KVCache, length: int, adapter: Adapter, source: str) -> None:
    """Raise unless the model makes the cache's first `length` keys and values, and give the cache its stamp."""
    origin, stamp, valid_mask = cache.state.origin, adapter.stamp(), cache.state.history.valid_mask
    assert origin is not None
    rope = adapter.rope.at(origin.rope.seq_len if origin.rope else max(int(valid_mask[:, :length].sum(-1).max()), 1))
    # `model.to(dtype)` rounds the frequencies too. A file that doesn't say what they were may have had any of these.
    ropes = [rope, *(adapter.rope.at(rope.seq_len, dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16))]
    if origin.rope:
        if not origin.rope.is_close(rope) and not (
            any(map(origin.rope.is_close, ropes)) and any(map(rope.is_close, ropes[1:]))
        ):
            raise MismatchError(_OTHER_ROPE.format(source))
        ropes = [origin.rope]
    elif not any(map(rope.is_close, ropes[1:])):
        ropes = [rope]
    may_be_same = origin.weights_digest is None or (origin.weights_digest == stamp.digest != "")
    tolerance = _SAME_WEIGHTS_TOLERANCE if may_be_same else _rounding_tolerance(origin, adapter)
    found = _Probe(cache, valid_mask[0, :length], adapter, stamp).match(ropes, tolerance, source)
    if not found.rope.is_close(rope):
        _rotate_again(cache, adapter, found, rope)
    rounding = max(origin.rounding, _rounding(adapter))
    cache.set_origin(replace(origin, rope=rope, weights_digest=stamp.digest, stamp=stamp, rounding=rounding))


def _rounding(adapter: Adapter) -> float:
    """The epsilon of the model's products now."""
    device = adapter.decoder.device
    is_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return max(torch.finfo(product_dtype(device, adapter.decoder.dtype)).eps, 2**-10 if is_tf32 else 0)


def _rounding_tolerance(origin: Origin, adapter: Adapter) -> float:
    """For weights that have changed, but may still compute the same, as when a LoRA has been merged."""
    return max(8 * origin.rounding, 8 * _rounding(adapter), 2e-4)


def _rotate_again(cache: KVCache, adapter: Adapter, old: _Placement, new: Rope) -> None:
    """A rounded frequency is off by whole turns after some thousand tokens."""
    positions = old.positions(cache.state.history.valid_mask)[:, None]
    for n, layer in enumerate(cache.layers):
        keys, values = layer.storage.read(0, cache.length)
        plain = rotate(at_least_float32(keys), -positions.to(keys.device), adapter.rotation(n, old.rope))
        layer.storage.write(0, rotate(plain, positions.to(keys.device), adapter.rotation(n, new)), values)
    cache.drop_clusters(cache.state)


class _FirstLayer(Exception):
    """Ends a forward pass, with the first layer's keys and values."""


class _FirstLayerCache(DynamicCache):
    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        raise _FirstLayer(keys, values)


class _Probe:
    """It looks at the first sequence, as far as `valid_mask` (tokens,) goes. The model is left as it was."""

    def __init__(self, cache: KVCache, valid_mask: Tensor, adapter: Adapter, stamp: Stamp) -> None:
        self._cache, self._valid_mask, self._adapter = cache, valid_mask[: cache.length], adapter
        self._token_ids = cache.state.history.token_ids[0, : len(self._valid_mask)]
        self._batch_size = len(stamp.adapter_names) or 1  # peft's `adapter_names` has an adapter for each sequence.

    @torch.no_grad()
    def match(self, ropes: list[Rope], tolerance: float, source: str) -> _Placement:
        """The placement that the keys have, from among `ropes`."""
        ways = (False,) if self._valid_mask.all() else (False, True)
        placements = [_Placement(rope, counts_padding) for rope in ropes for counts_padding in ways]
        error, placement = min(self._first_layer_errors(placements), key=lambda pair: pair[0])
        if not (
            error <= min(tolerance, _FIRST_LAYER_TOLERANCE) and all(x <= tolerance for x in self._errors(placement))
        ):
            raise MismatchError(_OTHER_WEIGHTS.format(source))
        return placement

    def _stored(self, layer: int, places: Tensor) -> list[Tensor]:
        kv = self._cache.layers[layer].storage.view
        return [kv.read(stored, 0, places.to(stored.device)).float() for stored in (kv.keys, kv.values)]

    def _first_layer_errors(self, placements: list[_Placement]) -> Iterator[tuple[float, _Placement]]:
        """There a key depends only on its token and position. So each token is checked, where it last occurs."""
        places = (self._valid_mask & (self._token_ids != UNKNOWN_TOKEN)).nonzero()[:, 0]
        if not len(places):
            yield 0.0, placements[0]
            return
        token_ids, token_of_place = self._token_ids[places].unique(return_inverse=True)
        places = torch.zeros_like(token_ids).scatter_reduce(0, token_of_place, places, "amax")
        stored_keys, stored_values = self._stored(0, places)
        for placement in placements:
            positions = placement.positions(self._valid_mask)[places]
            try:
                # A mask with four axes is passed on as it is, and no attention gets to read it.
                self._run(token_ids, positions, placement.rope, _FirstLayerCache(), places.new_ones(1, 1, 1, 1).bool())
            except _FirstLayer as first:
                keys, values = (x.to(stored_keys) for x in first.args)
            yield max(_worst_token(stored_keys, keys), _worst_token(stored_values, values)), placement

    def _run(self, token_ids: Tensor, positions: Tensor, rope: Rope, cache: Any, mask: Tensor | None = None) -> None:
        decoder, inputs = self._adapter.rope.decoder_with(rope), {"input_ids": token_ids, "position_ids": positions}
        batch = {name: x.expand(self._batch_size, -1) for name, x in inputs.items()}
        type(decoder).forward(decoder, **batch, attention_mask=mask, **{self._adapter.cache_keyword: cache})

    def _errors(self, placement: _Placement) -> Iterator[float]:
        """Of the first tokens' keys and values, in every layer."""
        places = self._valid_mask.nonzero()[:_PROBE_TOKENS, 0]
        if not len(places) or (self._token_ids[places] == UNKNOWN_TOKEN).any():
            return
        made = DynamicCache()
        self._run(self._token_ids[places], placement.positions(self._valid_mask)[places], placement.rope, made)
        for n, layer in enumerate(made.layers[: len(self._cache.layers)]):
            for stored, expected in zip(self._stored(n, places), (layer.keys, layer.values), strict=True):
                gaps = (stored - expected.to(stored)).flatten(1).norm(dim=1)
                yield float(gaps.max() / stored.norm().clamp(min=1e-30))


def _worst_token(stored: Tensor, expected: Tensor) -> float:
    """The largest error of a token (..., KV heads, tokens, head dim), relative to a typical token's size."""
    gaps, sizes = ((x.square().sum((-3, -1))) for x in (stored - expected, stored))
    return float((gaps.max() / sizes.mean().clamp(min=1e-30)).sqrt().nan_to_num(torch.inf))
