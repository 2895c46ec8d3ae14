"""The KV cache, and every change that can be made to it. Nothing is evicted, so a dense step sees every token.

An exception at any line leaves the cache right, for three reasons:

- `state` is replaced in one assignment, and is the only place that has a length. Tokens stored past it are ignored.
- Clusters can always be worked out again, so they are dropped before the state that they describe is replaced.
- A change to all the layers is noted before it starts, and `recover` finishes or undoes it.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from openattn_plugin.cluster_index.geometry import Geometry
from openattn_plugin.cluster_index.layer import Fit, LayerIndex
from openattn_plugin.cluster_index.per_sequence import persistent_tensors
from openattn_plugin.kv_cache.document import Document
from openattn_plugin.kv_cache.origin import Origin
from openattn_plugin.kv_cache.state import CacheState
from openattn_plugin.kv_cache.storage import ContiguousStorage, Storage
from sparseattn_core.errors import MismatchError


@dataclass
class LayerCache:
    storage: Storage
    clusters: LayerIndex = field(default_factory=LayerIndex)


class _Selection(NamedTuple):
    """Layers are selected one at a time, so that memory never holds two whole caches."""

    slots: list[int]
    state: CacheState
    layers: list[LayerCache]  # Those that are done.


def _is_within(fit: Fit | None, lens: tuple[int, ...] | None) -> bool:
    """Whether the fit used no more than so many valid tokens of each sequence."""
    return bool(fit and lens and all(x.fitted_len <= limit for x, limit in zip(fit.layouts, lens, strict=True)))


class KVCache:
    def __init__(self, state: CacheState | None = None, layers: list[LayerCache] | None = None) -> None:
        self.state, self.layers = state or CacheState(), layers or []
        self.is_in_step = False
        self._selection: _Selection | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVCache":
        duplicate = KVCache()
        with torch.inference_mode(False):  # Or the copy could not be written to outside that mode.
            vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    @property
    def length(self) -> int:
        return self.state.history.length

    def window(self, layer: int) -> int | None:
        """A layer that has a sliding window keeps every token all the same, for rewinding."""
        return self.state.origin.windows[layer] if self.state.origin else None

    def layers_that_see(self, seq_len: int) -> Sequence[int]:
        """Those that have no window, or one that holds so many tokens. Only they can be sparse."""
        if self.state.origin is None or not any(windows := self.state.origin.windows):
            return range(len(self.layers))
        return [n for n in range(len(self.layers)) if (windows[n] or seq_len) >= seq_len]

    def recover(self) -> None:
        """Put right whatever an exception interrupted."""
        if selection := self._selection:
            with persistent_tensors(torch.device("cpu")):
                for n in range(len(self.layers)):
                    if n == len(selection.layers):
                        storage, clusters = self.layers[n].storage, self.layers[n].clusters
                        selection.layers.append(
                            LayerCache(storage.select(selection.slots), clusters.select(selection.slots))
                        )
                    self.layers[n] = selection.layers[n]
            self.state = selection.state
            self._selection = None
        if self.is_in_step:
            self.roll_back(self.state)
        if not self.length:
            self.layers = []

    # A step: `begin_step`, then `write` for each layer, and then `commit` or `roll_back`.

    def begin_step(self) -> None:
        self.is_in_step = True

    def write(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store a step's tokens after the cached ones, and give all that the layer's dense attention reads."""
        if is_new := layer == len(self.layers):
            self.layers.append(LayerCache(ContiguousStorage.empty_like(keys)))
        storage, start = self.layers[layer].storage, 0 if is_new else self.length
        self.require_dtype(layer, keys.dtype)
        storage.reserve(start, start + keys.shape[2])
        storage.write(start, keys, values)
        keys, values = storage.read(0 if is_new else self.window_start(layer), start + keys.shape[2])
        if keys.requires_grad and torch.is_grad_enabled():  # Autograd keeps these, and the storage will change.
            return keys.clone(), values.clone()
        return keys, values

    def require_dtype(self, layer: int, dtype: torch.dtype) -> None:
        held = self.layers[layer].storage.view.keys
        if dtype != held.dtype and not torch.is_autocast_enabled(held.device.type):
            raise MismatchError(
                f"The cache holds {held.dtype}, and the model now computes in {dtype}. "
                "Save the cache and load it again, which converts it."
            )

    def window_start(self, layer: int) -> int:
        """The first position that the next token sees."""
        return max(self.length - window + 1, 0) if (window := self.window(layer)) else 0

    def commit(self, state: CacheState) -> None:
        self.state = state
        self.is_in_step = False

    def roll_back(self, state: CacheState) -> None:
        """Return to a state from before a step, however far the step got."""
        self.is_in_step = True
        self.state = state
        self.drop_clusters(state)
        self.is_in_step = False

    def drop_clusters(self, state: CacheState) -> None:
        """Keep only the fits that the document of `state` was indexed with."""
        for n, layer in enumerate(self.layers):
            layer.clusters = LayerIndex(state.document_fit(n))

    def drop_indexes(self) -> None:
        for layer in self.layers:
            layer.clusters = LayerIndex(layer.clusters.fit)

    def with_geometry(self, state: CacheState, geometry: Geometry, heads: slice) -> CacheState:
        """`state` with a calibrated geometry. A layer whose geometry changes by that loses its clusters."""
        if geometry is state.geometry:
            return state
        pairs = zip(state.queries, geometry.moments, strict=False)
        queries = tuple(memory.with_static_moment(moment[heads]) for memory, moment in pairs)
        changed = [n for n, memory in enumerate(queries) if memory is not state.queries[n]]
        for n in changed:
            self.layers[n].clusters = LayerIndex()
        is_same = state.has_document_geometry and not changed
        return replace(state, queries=queries, geometry=geometry, has_document_geometry=is_same)

    # Changes between steps.

    def set_origin(self, origin: Origin) -> None:
        self.state = replace(self.state, origin=origin)

    def fits(self) -> tuple[Fit, ...]:
        """Every layer's fit, if all have one for the same layouts."""
        fits = tuple(fit for layer in self.layers if (fit := layer.clusters.fit))
        return fits if len(fits) == len(self.layers) and all(fit[1:] == fits[0][1:] for fit in fits) else ()

    def mark_document(self, length: int) -> None:
        """Make the cache an index, whose first `length` tokens are its document."""
        history, fits = self.state.history.truncated(length), self.fits()
        fits = fits if fits and _is_within(fits[0], history.num_valid) else ()
        with persistent_tensors(torch.device("cpu")):
            document = Document.of(history, [layer.storage for layer in self.layers], self.state.queries, fits)
        self.state = replace(self.state, document=document).with_new_prompt()

    def restore_tail(self) -> None:
        """If a question has overwritten the document's last tokens, drop the question and put them back."""
        self.recover()
        if (document := self.state.document) is None:
            return
        sources, start, held = list(document.sources), document.tail_start, self.state.history
        wanted = document.history.select(sources)
        if held.length >= wanted.length and torch.equal(held.token_ids[:, : wanted.length], wanted.token_ids):
            return
        self.state = state = replace(self.state, history=held.truncated(start))
        self.drop_clusters(state)
        for layer, (keys, values) in zip(self.layers, document.tails, strict=True):
            layer.storage.write(start, keys[sources], values[sources])
        self.start_prompt(replace(state, history=wanted, first_custom_mask=None, first_mask_edit=None))

    def shorten_document(self, length: int) -> None:
        """A cut before the tail does nothing here: `truncate` then makes the index a plain cache."""
        self.recover()
        if (document := self.state.document) and max(document.tail_start, 1) <= length < document.history.length:
            with persistent_tensors(torch.device("cpu")):
                document = document.shortened(length, [layer.storage for layer in self.layers])
            self.drop_clusters(state := replace(self.state, document=document).with_new_prompt())
            self.state = state

    def truncate(self, length: int) -> None:
        self.recover()
        if length <= 0:
            self.state = CacheState()
            self.layers = []
        elif length < self.length:
            state = self.state.truncated(length)
            for layer in self.layers:
                layer.clusters.truncate(length)
            num_valid, fits = state.history.num_valid, [x.clusters.fit for x in self.layers if x.clusters.fit]
            is_prompt_whole = all(a <= b for a, b in zip(state.prompt_lens or (), num_valid, strict=False))
            if is_prompt_whole and all(_is_within(fit, num_valid) for fit in fits):
                self.state = state
            else:
                self.start_prompt(state)

    def start_prompt(self, state: CacheState) -> None:
        """Take `state`, for a new prompt to follow. Only clusters that were fitted to a document alone are kept."""
        state = state.with_new_prompt()
        for n, layer in enumerate(self.layers):
            if _is_within(layer.clusters.fit, state.prompt_lens):
                layer.clusters.rewind(state.history.length)
            else:
                layer.clusters = LayerIndex(state.document_fit(n))
        self.state = state

    def undo_mask_edits(self) -> None:
        """Drop the tokens that were read under an edited mask, and give a document its own mask again."""
        if self.state.document and self.state.first_custom_mask is not None:
            self.truncate(self.state.first_custom_mask)
        if (first_edit := self.state.first_mask_edit) is None:
            return
        self.truncate(min(first_edit, self.state.document.history.length) if self.state.document else first_edit)
        state = replace(self.state, first_mask_edit=None)
        if document := state.document:
            mask = document.history.valid_mask[list(document.sources)]
            state = replace(state, history=state.history.with_mask(mask))
        self.drop_clusters(self.state)
        self.start_prompt(state)

    def select(self, slots: list[int], sets_order: bool = False) -> None:
        """Keep these slots, in this order. One may come several times. `sets_order` is for a user's own choice."""
        self.recover()
        if self.length and slots != list(range(len(self.state.history.num_valid))):
            with persistent_tensors(torch.device("cpu")):
                self._selection = _Selection(slots, self.state.select(slots, sets_order), [])
            self.recover()
