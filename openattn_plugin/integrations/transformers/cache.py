"""The KV cache as a transformers `Cache`. `kv_cache` holds all the state, but for a hybrid's recurrent layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import CacheLayerMixin

from openattn_plugin.integrations.transformers.adapter import Adapter
from openattn_plugin.integrations.transformers.answers import ANSWERS
from openattn_plugin.integrations.transformers.origin_check import accept_loaded
from openattn_plugin.kv_cache.cache import KVCache
from openattn_plugin.kv_cache.history import UNKNOWN_TOKEN
from openattn_plugin.kv_cache.index_file import load_index, save_index
from sparseattn_core.errors import InputError, UnsupportedError


class OpenAttentionLayer(CacheLayerMixin):
    """A view of one layer."""

    is_croppable = is_initialized = True

    def __init__(self, kv: KVCache, layer: int) -> None:
        self._kv, self._layer, self.is_sliding = kv, layer, bool(kv.window(layer))

    @property
    def keys(self) -> Tensor:
        return self._kv.layers[self._layer].storage.read(0, self._kv.length)[0]

    @property
    def values(self) -> Tensor:
        return self._kv.layers[self._layer].storage.read(0, self._kv.length)[1]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """A layer has a view only once it has storage."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self._kv.write(self._layer, key_states, value_states)

    def get_seq_length(self) -> int:
        return self._kv.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        start = self._kv.window_start(self._layer)
        return self._kv.length - start + query_length, start

    def get_max_length(self) -> int:
        return -1


class OuterCall(NamedTuple):
    """What the whole model was called with. A vision model gives its decoder embeddings, and perhaps 4D masks."""

    token_ids: Any = None
    mask: Any = None
    num_wanted: int | None = None  # The last tokens whose outputs it uses, if it is known not to use all.


class OpenAttentionCache(Cache):
    """A transformers `Cache` that knows its tokens, and keeps a cluster index beside their keys and values."""

    is_compileable = offloading = False
    layer_class_to_replicate = None

    def __init__(self, kv: KVCache | None = None) -> None:
        self.kv = kv or KVCache()  # The base class would assign `layers`.
        self.outer_call = OuterCall()
        self.position_shifts: Tensor | None = None  # See `media.py`.
        # Of a hybrid: transformers' own layers for all but attention, by `layer_idx`, and the tokens they have seen.
        self.recurrent: dict[int, Any] = {}
        self.recurrent_len: int | None = 0

    @contextmanager
    def in_outer_call(self, call: OuterCall) -> Iterator[None]:
        self.outer_call = call
        try:
            yield
        finally:
            self.outer_call = OuterCall()

    def start_recurrent_layers(self, config: Any) -> None:
        layers = DynamicCache(config=config).layers
        self.recurrent = {n: layer for n, layer in enumerate(layers) if not isinstance(layer, CacheLayerMixin)}
        self.recurrent_len = 0

    def _number(self, layer_idx: int) -> int:
        """Among the layers that have keys and values."""
        return layer_idx - sum(n < layer_idx for n in self.recurrent)

    @property
    def layers(self) -> list[Any]:
        count = len(self.kv.layers)
        if self.recurrent:  # Their places must be right from the first step on.
            count = max(len(self.kv.state.origin.windows) if self.kv.state.origin else 0, count) + len(self.recurrent)
        return [self.recurrent.get(n) or OpenAttentionLayer(self.kv, self._number(n)) for n in range(count)]

    @property
    def token_ids(self) -> Tensor:
        """(batch, tokens), with -1 for a token that came as an embedding."""
        self.kv.recover()
        return self.kv.state.history.token_ids.clone()

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, None]]:
        return ((layer.keys, layer.values, None) for layer in self.layers if isinstance(layer, OpenAttentionLayer))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.kv.length

    @torch.compiler.disable
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        kv, layer_idx = self.kv, self._number(layer_idx)
        if kv.is_in_step:
            return kv.write(layer_idx, key_states, value_states)
        # Outside `apply` no runner begins and commits the step, so it ends at the last layer that the cache knows of.
        if kv.state.document:
            raise InputError("An indexed document needs the plugin. Run the model inside `openattn.apply(model)`.")
        if self.recurrent:
            raise InputError("A hybrid model's cache needs the plugin. Run the model inside `openattn.apply(model)`.")
        if layer_idx == 0:
            kv.recover()
        is_last = layer_idx == max(len(kv.layers) - 1, 0)
        stored = kv.write(layer_idx, key_states, value_states)
        if is_last:
            token_ids = torch.full_like(key_states[:, 0, :, 0], UNKNOWN_TOKEN, dtype=torch.int64)
            kv.commit(replace(kv.state, history=kv.state.history.appended(token_ids, None)))
        return stored

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number of tokens goes. A positive one is the length to keep, as in transformers 5.17."""
        count = int(tokens_to_remove)
        length = count if count > 0 else self.kv.length + count
        for layer in self.recurrent.values() if length > 0 else ():
            layer.crop(min(length - self.kv.length, 0))
        if self.recurrent_len == self.kv.length:
            self.recurrent_len = max(min(length, self.kv.length), 0)
        if length < self.kv.length and self not in ANSWERS:  # `generate()` crops only drafts.
            if (document := self.kv.state.document) and length <= document.history.length:
                self.kv.restore_tail()
            self.kv.shorten_document(length)
        self.kv.truncate(length)

    def reset(self) -> None:
        self.kv.truncate(0)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.kv.length:
            self._select(self._slots()[torch.as_tensor(indices).cpu()], sets_order=self not in ANSWERS)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(self._slots().repeat_interleave(repeats), sets_order=True)

    def _select(self, slots: Tensor, sets_order: bool) -> None:
        length, self.recurrent_len = self.recurrent_len, None
        self.kv.select(slots.tolist(), sets_order)
        for layer in self.recurrent.values():
            layer.reorder_cache(slots)
        self.recurrent_len = length

    def _slots(self) -> Tensor:
        self.kv.recover()
        return torch.arange(len(self.kv.state.history.num_padding), device="cpu")

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write the keys, the values and the clusters. Of an index, only the document is written."""
        if self.recurrent:
            raise UnsupportedError("A recurrent layer's state can't be stored, so this cache can't be saved.")
        save_index(path, self.kv, overwrite)

    @classmethod
    def load(cls, source: str | Path, model: Any) -> Self:
        """Read a local file, or `hf://owner/repo/file`, onto the model's devices and into its dtype."""
        adapter = Adapter(model)
        adapter.require_all_heads("load an index")
        adapter.require_rewindable("load an index")
        kv, header = load_index(source, adapter.destination())
        accept_loaded(kv, header.document_tokens or header.tokens, adapter, str(source))
        if header.document_tokens:
            kv.mark_document(header.document_tokens)
        return cls(kv)
