"""The KV cache as a transformers `Cache`. It only translates: `kv_cache` holds all the state."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin

from openattn_plugin.integrations.transformers.adapter import Adapter
from openattn_plugin.integrations.transformers.answers import ANSWERS
from openattn_plugin.integrations.transformers.origin_check import accept_loaded
from openattn_plugin.kv_cache.cache import KVCache
from openattn_plugin.kv_cache.history import UNKNOWN_TOKEN
from openattn_plugin.kv_cache.index_file import load_index, save_index
from sparseattn_core.errors import InputError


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


class OpenAttentionCache(Cache):
    """A transformers `Cache` that knows its tokens, and keeps a cluster index beside their keys and values."""

    is_compileable = offloading = False
    layer_class_to_replicate = None

    def __init__(self, kv: KVCache | None = None) -> None:
        self.kv = kv or KVCache()  # The base class would assign `layers`.

    @property
    def layers(self) -> list[OpenAttentionLayer]:
        return [OpenAttentionLayer(self.kv, n) for n in range(len(self.kv.layers))]

    @property
    def token_ids(self) -> Tensor:
        """(batch, tokens), with -1 for a token that came as an embedding."""
        self.kv.recover()
        return self.kv.state.history.token_ids.clone()

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, None]]:
        return ((layer.keys, layer.values, None) for layer in self.layers)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.kv.length

    @torch.compiler.disable
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        kv = self.kv
        if kv.is_in_step:
            return kv.write(layer_idx, key_states, value_states)
        # Outside `apply` no runner begins and commits the step, so it ends at the last layer that the cache knows of.
        if kv.state.document:
            raise InputError("An indexed document needs the plugin. Run the model inside `openattn.apply(model)`.")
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
        if length < self.kv.length and self not in ANSWERS:  # `generate()` crops only drafts.
            if (document := self.kv.state.document) and length <= document.history.length:
                self.kv.restore_tail()
            self.kv.shorten_document(length)
        self.kv.truncate(length)

    def reset(self) -> None:
        self.kv.truncate(0)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.kv.length:
            self.kv.select(self._slots()[torch.as_tensor(indices).cpu()].tolist(), sets_order=self not in ANSWERS)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.kv.select(self._slots().repeat_interleave(repeats).tolist(), sets_order=True)

    def _slots(self) -> Tensor:
        self.kv.recover()
        return torch.arange(len(self.kv.state.history.num_padding), device="cpu")

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write the keys, the values and the clusters. Of an index, only the document is written."""
        save_index(path, self.kv, overwrite)

    @classmethod
    def load(cls, source: str | Path, model: Any) -> Self:
        """Read a local file, or `hf://owner/repo/file`, onto the model's devices and into its dtype."""
        adapter = Adapter(model)
        adapter.require_all_heads("load an index")
        kv, header = load_index(source, adapter.destination())
        accept_loaded(kv, header.document_tokens or header.tokens, adapter, str(source))
        if header.document_tokens:
            kv.mark_document(header.document_tokens)
        return cls(kv)
