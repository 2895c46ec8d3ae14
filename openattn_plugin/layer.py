"""One layer of the cache: its rows, and the upkeep of its index."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from openattn_plugin.ops.codebook import Codebook
from openattn_plugin.ops.index import SPARE_STEPS, Index, Rows
from openattn_plugin.ops.layout import Layout
from openattn_plugin.ops.queries import QueryMemory
from openattn_plugin.ops.searches import SEARCHES
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.state import lasting
from openattn_plugin.ops.storage import Storage
from sparseattn_core.backends import Backend
from sparseattn_core.errors import MismatchError


class Plan(NamedTuple):
    """What a codebook is fitted for. Another plan needs another codebook."""

    settings: Settings
    layouts: tuple[Layout, ...]


class Context(NamedTuple):
    """What all layers share in one sparse step."""

    plan: Plan
    is_real: Tensor
    real_rows: list[int]
    frequencies: Tensor  # Of the rotary position.
    backend: Backend


class OpenAttentionLayer(CacheLayerMixin):
    """The codebook is fitted, and the index built from it, by the first step that needs them."""

    is_croppable = True
    storage: Storage
    queries: QueryMemory

    def __init__(self) -> None:
        self.is_initialized = False  # The base class would also assign `keys` and `values`.
        self.plan: Plan | None = None
        self.codebook: Codebook | None = None
        self.index: Index | None = None
        self.has_queries = False
        self.window: int | None = None  # If it has one, it is dense. It keeps every row all the same, for rewinding.

    @property
    def is_sliding(self) -> bool:
        return self.window is not None

    @property
    def keys(self) -> Tensor | None:
        return self.storage.keys[:, :, : self.storage.length] if self.is_initialized else None

    @property
    def values(self) -> Tensor | None:
        return self.storage.values[:, :, : self.storage.length] if self.is_initialized else None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device = key_states.dtype, key_states.device
        self.storage, self.is_initialized = Storage(key_states), True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.get_seq_length():
            self.lazy_initialization(key_states, value_states)
        if key_states.dtype != self.dtype and not torch.is_autocast_enabled(self.device.type):
            raise MismatchError(
                f"The cache holds {self.dtype}, and the model now computes in {key_states.dtype}. "
                "Save the cache and load it again, which converts it."
            )
        _, first = self.get_mask_sizes(0)
        self.storage.append(key_states, value_states)
        keys, values = (
            stored[:, :, first : self.storage.length] for stored in (self.storage.keys, self.storage.values)
        )
        if keys.requires_grad and torch.is_grad_enabled():  # Autograd keeps these, and the storage will change.
            return keys.clone(), values.clone()
        return keys, values

    def get_seq_length(self) -> int:
        return self.storage.length if self.is_initialized else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = 0 if self.window is None else max(self.get_seq_length() - self.window + 1, 0)
        return self.get_seq_length() - first + query_length, first

    def get_max_length(self) -> int:
        return -1

    def truncate(self, length: int) -> None:
        if length < self.get_seq_length():
            self.storage.resize(length)
            if self.index is not None and length < self.index.length:
                self.index = None

    def select(self, sequences: Tensor, order: list[int]) -> None:
        self.storage.select(sequences)
        if self.has_queries:
            self.queries = self.queries.select(sequences)
        if self.plan is not None and self.codebook is not None:
            self.plan = self.plan._replace(layouts=tuple(self.plan.layouts[n] for n in order))
            self.codebook = self.codebook.select(sequences)
        if self.index is not None:
            self.index = self.index.select(sequences)

    def observe(self, q: Tensor, positions: Tensor, is_real: Tensor, frequencies: Tensor) -> None:
        if not self.has_queries:
            self.queries, self.has_queries = QueryMemory.empty(q), True
        self.queries.observe(q, positions.to(q.device), is_real[:, : self.storage.length].to(q.device), frequencies)

    def use_static_moment(self, moment: Tensor) -> None:
        with lasting(self.device):
            moment_sum = moment.to(self.queries.moment_sum) * self.queries.count[:, None, None, None]
        if not torch.equal(moment_sum, self.queries.moment_sum):
            self.queries.moment_sum, self.codebook = moment_sum, None

    def is_fitted_for(self, plan: Plan) -> bool:
        return self.codebook is not None and self.plan == plan

    def fit(self, context: Context) -> Codebook:
        """The codebook for the context's plan, fitted now if need be."""
        if not self.is_fitted_for(context.plan):
            self.codebook = self.index = None

            def geometry(sequence: int, rows: int) -> Tensor:
                return self.queries.geometry(sequence, rows, context.frequencies)

            is_real, heads = context.is_real[:, : self.storage.length].to(self.device), self.queries.question.shape[1]
            settings, layouts = context.plan
            self.codebook = SEARCHES[settings.search].codebook.fit(
                self.storage.keys, is_real, heads, geometry, layouts, settings, context.backend
            )
            self.plan = context.plan
        assert self.codebook is not None
        return self.codebook

    def indexed(self, context: Context) -> tuple[Index, Rows]:
        """The index, brought up to the present rows, and what it is a function of."""
        storage, (settings, layouts), backend = self.storage, context.plan, context.backend
        rows = Rows(storage, context.is_real.to(self.device), self.fit(context))
        if self.index is None or not 0 <= storage.length - self.index.length < SPARE_STEPS:
            self.index = None  # Its memory is free before the next is built.
            self.index = SEARCHES[settings.search].index_type.build(rows, layouts, backend)
        if not self.index.has_room(storage):
            self.index.make_room(storage.capacity, layouts, context.real_rows, backend)
        self.index.catch_up(rows, backend)
        return self.index, rows

    @torch.no_grad()
    def decode(self, q: Tensor, scale: float, context: Context, usage: Tensor) -> Tensor:
        """Sparse attention for the last row's queries (batch, heads, head size)."""
        index, rows = self.indexed(context)
        return index.attend(q, scale, rows, usage, context.plan.settings, context.backend)

    # A step that a CUDA graph can replay has the host's work before and after its launches. No context means dense.

    def is_ready(self, context: Context | None) -> bool:
        storage, index = self.storage, self.index
        if storage.length == storage.capacity or context is None:
            return storage.length < storage.capacity
        return (
            index is not None and self.plan == context.plan and index.length > storage.length and index.spare_steps > 0
        )

    def get_ready(self, context: Context | None) -> None:
        length = self.storage.length
        self.storage.reserve(length + 1)
        if context is not None:
            self.storage.resize(length + 1)  # The row isn't there yet, but it is recent, so the index won't read it.
            self.indexed(context)
            self.storage.resize(length)

    def launch_dense(self, is_real: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        from openattn_plugin.kernels.dense import dense_step_triton

        return dense_step_triton(q, k, v, scale, self.storage, is_real)

    def launch_sparse(self, context: Context, usage: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        assert self.index is not None
        rows = Rows(self.storage, context.is_real, self.codebook)
        return self.index.launch_step(q, k, v, scale, rows, usage, context.plan.settings)

    def count_step(self, context: Context | None) -> None:
        self.storage.length += 1
        if context is not None and self.index is not None:
            self.index.length += 1
            self.index.spare_steps -= 1

    def undo_step(self, length: int) -> None:
        """However far its launches got."""
        self.storage.resize(length)
        self.index = None
