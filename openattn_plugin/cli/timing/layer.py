"""One layer's storage and cluster index, driven by tensors with no model."""

import torch
from torch import Tensor

from openattn_plugin.cluster_index.base import ClusterIndex
from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.layer import LayerIndex
from openattn_plugin.cluster_index.layout import Budget, choose_layout, least_weight
from openattn_plugin.cluster_index.queries import QueryMemory
from openattn_plugin.cluster_index.rope import Rotation
from openattn_plugin.kv_cache.storage import ContiguousStorage, Storage
from openattn_plugin.settings import Settings
from sparseattn_core.backends import Backend


class SingleLayer:
    def __init__(
        self,
        prompt: tuple[Tensor, Tensor, Tensor],
        valid_mask: Tensor,
        rotation: Rotation,
        budget: Budget,
        settings: Settings,
        backend: Backend,
    ) -> None:
        """`prompt` has the last queries, and all the keys and values. `valid_mask` covers the tokens to come too."""
        q, k, v = prompt
        self.valid_mask, self.rotation = valid_mask, rotation
        self.budget, self.settings, self.backend = budget, settings, backend
        self.storage: Storage = ContiguousStorage.empty_like(k)
        self.clusters, self.length, self.prompt_len = LayerIndex(), 0, k.shape[2]
        self._num_valid = valid_mask.cumsum(-1).cpu()
        self._positions = valid_mask[:, : self.prompt_len].cumsum(-1)[:, -q.shape[2] :] - 1
        self.append(k, v)
        self.record_queries(q)

    def record_queries(self, q: Tensor) -> None:
        prompt_mask = self.valid_mask[:, : self.prompt_len]
        self.queries = QueryMemory.empty(q).with_queries(q, self._positions, prompt_mask, self.rotation)

    def append(self, k: Tensor, v: Tensor) -> None:
        self.storage.reserve(self.length, self.length + k.shape[2])
        self.storage.write(self.length, k, v)
        self.length += k.shape[2]

    def batch(self, seq_len: int) -> DecodeBatch:
        num_valid, prompt_lens = (self._num_valid[:, length - 1].tolist() for length in (seq_len, self.prompt_len))
        layouts = tuple(choose_layout(*x, self.budget, self.settings) for x in zip(num_valid, prompt_lens, strict=True))
        options = self.settings, self.backend, least_weight(self.budget)
        return DecodeBatch.of(self.valid_mask, seq_len, tuple(num_valid), layouts, *options)

    def prepared_index(self, batch: DecodeBatch) -> ClusterIndex:
        self.storage.reserve(self.length, max(batch.host_lens))
        return self.clusters.prepare(self.storage.view, batch, self.queries, self.rotation)

    @torch.no_grad()
    def decode(self, q: Tensor, scale: float, usage: Tensor) -> Tensor:
        """Sparse attention for the last token's queries (batch, heads, head dim)."""
        batch = self.batch(self.length)
        return self.prepared_index(batch).attend(q, scale, self.storage.view, batch, usage)
