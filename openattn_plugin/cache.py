"""The KV cache that keeps a cluster index beside its rows."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache

from openattn_plugin.adapter import Adapter
from openattn_plugin.geometry import Geometry
from openattn_plugin.index_file import Contents, load_index, save_index
from openattn_plugin.layer import OpenAttentionLayer, Plan
from openattn_plugin.ledger import UNKNOWN_TOKEN, Ledger
from openattn_plugin.ops.layout import choose_layout
from openattn_plugin.ops.settings import Settings
from openattn_plugin.probe import require_same_rows
from sparseattn_core.errors import InputError, MismatchError, UnsupportedError
from sparseattn_core.fingerprint import Fingerprint, adapters_in_force

_LOOSE_TOKENS = 8  # So many last tokens of a document may merge with the question when they are tokenised together.


def _all_within(counts: list[int], limits: list[int]) -> bool:
    return all(count <= limit for count, limit in zip(counts, limits, strict=False))


class OpenAttentionCache(Cache):
    """A transformers `Cache` that knows its tokens. Nothing is evicted, so dense steps see every row."""

    layers: list[OpenAttentionLayer]

    def __init__(self) -> None:
        super().__init__(layer_class_to_replicate=OpenAttentionLayer)
        self.ledger = Ledger()
        self.fingerprint: Fingerprint | None = None
        self.model_name = ""
        self.document_tokens = 0  # Above 0 in an index: every input must begin with these.
        self.adapters = ""  # In an index, those of the model when its rows were last known to be that model's.
        self.prompt_rows: list[int] | None = None  # Each sequence's real rows when its geometry was settled.
        self.custom_mask_start: int | None = None  # The first row that came with a mask that the ledger can't hold.
        self.input_tokens = 0  # During `generate()`, the length of its input, all of which is prefill.
        self.most_tokens = math.inf  # During `generate()`, the length at which it must stop.
        self._geometry: Geometry | None = None  # The one that the layers are known to have.

    @property
    def token_ids(self) -> Tensor:
        """(batch, tokens), with -1 for a row that came as an embedding."""
        return self.ledger.token_ids[:, : self.ledger.length].clone()

    def __iter__(self) -> Iterator[tuple[Tensor | None, Tensor | None, None]]:
        return ((layer.keys, layer.values, None) for layer in self.layers)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx == 0 and self.ledger.length == self.get_seq_length():  # No hook has recorded these tokens.
            if self.document_tokens:
                raise InputError("An indexed document needs the plugin. Run the model inside `openattn.apply(model)`.")
            self.ledger.append(torch.full_like(key_states[:, 0, :, 0], UNKNOWN_TOKEN, dtype=torch.int64), None)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def plan(self, real_rows: list[int], budget: float | None, settings: Settings) -> Plan:
        pairs = zip(real_rows, self.prompt_rows or real_rows, strict=True)
        return Plan(settings, tuple(choose_layout(rows, prompt_rows, budget, settings) for rows, prompt_rows in pairs))

    def use_geometry(self, geometry: Geometry, heads: slice) -> None:
        """It replaces the static moment from the prompt, so an index carries it along."""
        if geometry is not self._geometry:
            for layer, moment in zip(self.layers, geometry.moments, strict=True):
                layer.use_static_moment(moment[heads])
            self._geometry = geometry

    def forget_clusters(self) -> None:
        """What follows is a new prompt. Only clusters that were fitted to a document alone are kept."""
        if not self.document_tokens:
            self.prompt_rows = self._geometry = None
        keeps_codebooks = self.prompt_rows is not None and _all_within(self._fitted_rows(), self.prompt_rows)
        for layer in self.layers:
            layer.index, layer.codebook = None, layer.codebook if keeps_codebooks else None

    def _fitted_rows(self) -> list[int]:
        plan = next((layer.plan for layer in self.layers if layer.codebook), None)
        return [layout.fitted_rows for layout in plan.layouts] if plan else []

    def require_same_adapters(self, adapter: Adapter) -> None:
        """An index outlives a change of LoRA, and its rows don't."""
        if self.document_tokens and (adapters := adapters_in_force(adapter.decoder)) != self.adapters:
            require_same_rows("The index", adapter, self.ledger, self.layers)
            self.adapters = adapters

    def rewind_to(self, token_ids: Tensor, mask: Tensor | None, copies: int) -> None:
        """Keep what `token_ids` begins with, short of its last token, in `copies` of each of its sequences."""
        shared = self.ledger.shared_prefixes(token_ids, mask)
        lengths, sequences = shared.max(-1)
        length = int(lengths.min())
        if length < self._fixed_tokens():
            raise MismatchError(
                f"The input does not begin with the indexed document: they part at token {length} of "
                f"{self.document_tokens}. Put the whole document first, then any padding, then the question."
            )
        if shared.amax(0).min() < self._fixed_tokens():
            raise MismatchError("The index holds several documents. Give a batch with a question on each of them.")
        if len(shared) == shared.shape[1]:  # Equal prompts would all have chosen the first.
            sequences = torch.arange(len(shared), device=shared.device).where(shared.diagonal() >= length, sequences)
        self.truncate(min(length, token_ids.shape[1] - 1))
        self.forget_clusters()
        self.batch_select_indices(sequences.repeat_interleave(copies))

    def rewind_by_length(self, length: int, sequences: int) -> None:
        """For an input that leaves the cached tokens out. Sequences that are then all alike can be any number."""
        if length < self._fixed_tokens():
            raise MismatchError(
                f"attention_mask covers {length} tokens before the input, and the indexed document has "
                f"{self.document_tokens}. Give a mask of the document and the question."
            )
        self.truncate(length)
        self.forget_clusters()
        if len(held := self.token_ids) != sequences and (held == held[:1]).all():
            self.batch_select_indices(torch.zeros(sequences, dtype=torch.int64))

    def _fixed_tokens(self) -> int:
        return self.document_tokens - min(_LOOSE_TOKENS, self.document_tokens // 2)

    def truncate(self, length: int) -> None:
        if length <= 0:
            self.reset()
        elif length < self.ledger.length:
            self.ledger.truncate(length)
            for layer in self.layers:
                layer.truncate(length)
            if length < self._fixed_tokens() - 1:
                self.document_tokens = 0
            if self.custom_mask_start is not None and length <= self.custom_mask_start:
                self.custom_mask_start = None
            if not all(
                _all_within(rows, self.ledger.real_rows) for rows in (self.prompt_rows or [], self._fitted_rows())
            ):
                self.forget_clusters()

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number of tokens goes. A positive one is the length to keep, as in transformers 5.17."""
        count = int(tokens_to_remove)
        self.truncate(count if count > 0 else self.ledger.length + count)

    def reset(self) -> None:
        self.layers, self.ledger, self.fingerprint = [], Ledger(), None
        self.document_tokens, self.prompt_rows, self.custom_mask_start, self._geometry = 0, None, None, None

    def batch_select_indices(self, indices: Tensor) -> None:
        if not self.ledger.length:
            return
        sequences = torch.arange(len(self.ledger.token_ids))[torch.as_tensor(indices).cpu()]
        if (order := sequences.tolist()) != list(range(len(self.ledger.token_ids))):
            with torch.inference_mode(False), torch.no_grad():
                self.ledger.select(sequences)
                for layer in self.layers:
                    layer.select(sequences, order)
            self.prompt_rows = self.prompt_rows and [self.prompt_rows[n] for n in order]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.ledger.token_ids)).repeat_interleave(repeats))

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write the keys, the values and the cluster index."""
        self.truncate(min((layer.get_seq_length() for layer in self.layers), default=0))  # A call may have failed.
        is_plain = self.custom_mask_start is None and all(layer.has_queries for layer in self.layers)
        if self.fingerprint is None or not is_plain:
            raise InputError("This cache holds no prompt that the plugin has read. Make one with `openattn.index`.")
        if self.layers[0].storage.keys.shape[1] != self.fingerprint.architecture["KV heads"]:
            raise UnsupportedError("Under tensor parallelism a process has only some heads, and can't save an index.")
        rows = self.ledger, self.layers, self.document_tokens, self.prompt_rows
        save_index(path, Contents(self.fingerprint, self.model_name, *rows), overwrite)

    @classmethod
    def load(cls, source: str | Path, model: Any) -> Self:
        """Read a local file, or `hf://owner/repo/file`, onto the model's devices and into its dtype."""
        cache = cls()
        contents = load_index(source, adapter := Adapter(model))
        cache.adapters = adapters_in_force(adapter.decoder)
        cache.fingerprint, cache.model_name, cache.ledger, cache.layers = contents[:4]
        cache.document_tokens, cache.prompt_rows = contents[4:]
        return cache
