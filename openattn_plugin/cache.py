"""The KV cache that keeps a cluster index beside its rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache

from openattn_plugin.adapter import Adapter
from openattn_plugin.index_file import Contents, load_index, save_index
from openattn_plugin.layer import OpenAttentionLayer, Plan
from openattn_plugin.ledger import UNKNOWN_TOKEN, Ledger
from openattn_plugin.ops.layout import choose_layout
from openattn_plugin.ops.settings import Settings
from sparseattn_core.errors import InputError, MismatchError
from sparseattn_core.fingerprint import Fingerprint

_LOOSE_TOKENS = 8  # So many last tokens of a document may merge with the question when they are tokenised together.


class OpenAttentionCache(Cache):
    """A transformers `Cache` that knows its tokens. Nothing is evicted, so dense steps see every row."""

    layers: list[OpenAttentionLayer]

    def __init__(self) -> None:
        super().__init__(layer_class_to_replicate=OpenAttentionLayer)
        self.ledger = Ledger()
        self.fingerprint: Fingerprint | None = None
        self.document_tokens = 0  # Above 0 in an index: every input must begin with these.
        self.prompt_rows: list[int] | None = None  # Each sequence's real rows when its geometry was settled.
        self.has_custom_mask = False
        self.input_tokens: int | None = None  # The length of `generate()`'s input, until its first forward call.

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

    def plan(self, budget: float, settings: Settings) -> Plan:
        pairs = zip(self.ledger.real_rows, self.prompt_rows or self.ledger.real_rows, strict=True)
        return Plan(settings, tuple(choose_layout(rows, prompt_rows, budget, settings) for rows, prompt_rows in pairs))

    def forget_clusters(self) -> None:
        """What follows is a new prompt, whose queries decide the clusters. A document keeps its own."""
        for layer in self.layers:
            layer.index = None
            if not self.document_tokens:
                layer.codebook = self.prompt_rows = None

    def rewind_to(self, token_ids: Tensor, mask: Tensor | None, copies: int) -> None:
        """Keep what `token_ids` begins with, short of its last token, in `copies` of each of its sequences."""
        lengths, sequences = self.ledger.shared_prefixes(token_ids, mask).max(-1)
        length = int(lengths.min())
        if length < self._fixed_tokens():
            raise MismatchError(
                f"The input does not begin with the indexed document: they part at token {length} of "
                f"{self.document_tokens}. Put the whole document before the question, or index this one."
            )
        if len(lengths) == len(self.ledger.token_ids):  # Equal prompts would all have chosen the first.
            own = torch.arange(len(lengths), device=lengths.device)
            sequences = own.where(self.ledger.shared_prefixes(token_ids, mask).diagonal() >= length, sequences)
        self.truncate(min(length, token_ids.shape[1] - 1))
        self.forget_clusters()
        self.batch_select_indices(sequences.repeat_interleave(copies))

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
            if any(rows < then for rows, then in zip(self.ledger.real_rows, self.prompt_rows or (), strict=False)):
                self.forget_clusters()

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number of tokens goes. A positive one is the length to keep, as in transformers 5.17."""
        count = int(tokens_to_remove)
        self.truncate(count if count > 0 else self.ledger.length + count)

    def reset(self) -> None:
        self.layers, self.ledger, self.fingerprint = [], Ledger(), None
        self.document_tokens, self.prompt_rows, self.has_custom_mask = 0, None, False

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
        if self.fingerprint is None or self.has_custom_mask or not all(layer.has_queries for layer in self.layers):
            raise InputError("This cache holds no prompt that the plugin has read. Make one with `openattn.index`.")
        contents = Contents(self.fingerprint, self.ledger, self.layers, self.document_tokens, self.prompt_rows)
        save_index(path, contents, overwrite)

    @classmethod
    def load(cls, source: str | Path, model: Any) -> Self:
        """Read a local file, or `hf://owner/repo/file`, onto the model's devices and into its dtype."""
        cache = cls()
        contents = load_index(source, Adapter(model))
        cache.fingerprint, cache.ledger, cache.layers, cache.document_tokens, cache.prompt_rows = contents
        return cache
