"""What goes into the planner for one forward step, and what comes out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from openattn_plugin.attention.prefill_plan import PrefillPlan, Prompt
from openattn_plugin.attention.report import Stats
from openattn_plugin.cluster_index.base import ClusterIndex
from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.queries import QueryMemory
from openattn_plugin.cluster_index.rope import Rotation
from openattn_plugin.kv_cache.cache import KVCache
from openattn_plugin.kv_cache.state import CacheState

SLIDING_WINDOW = "the layer has a sliding window"


class Request(NamedTuple):
    """A generation loop that the step belongs to. Its mask only grows, so its decode steps need not look at it."""

    input_len: int  # All of the input is prefill, even if it comes a token at a time.
    max_len: float = math.inf


class StepInput(NamedTuple):
    """One forward call, as the integration describes it."""

    token_ids: Tensor  # (slots, new tokens)
    mask: Tensor | None  # (slots, cached and new tokens)
    positions: Tensor | None  # (slots or 1, new tokens). With None they go on from the cache's length.
    rotation_of: Callable[[int], Rotation]  # A layer's RoPE.
    request: Request | None = None
    eager_reason: str | None = None  # Why the integration can't replay the step, if it can't.
    has_custom_mask: bool = False  # One that isn't 2D, which only dense attention can follow.
    needs_weights: bool = False  # The attention weights, which only dense attention has.
    prompt: Prompt | None = None  # None if every token's output is wanted.


@dataclass
class StepMetadata:
    """All that the eager or the replay back end needs for one step. The cache's length is unchanged until `finish`."""

    cache: KVCache
    state: CacheState  # The cache's state after the step.
    stats: Stats
    call: StepInput
    is_decode: bool
    dense_reason: str | None = None  # None for a sparse step.
    batches: list[DecodeBatch] = field(default_factory=list)  # In a sparse step, one for each new token.
    sparse_layers: Sequence[int] = ()  # In a sparse step, those that see the whole context.
    backend_reason: str | None = None  # Why the Triton kernels can't run, if they can't.
    eager_reason: str | None = None  # None for a step that a CUDA graph can replay.
    queries: list[QueryMemory] | None = None  # While a prompt is read, each layer appends its updated memory.
    prefill: PrefillPlan | None = None  # If the plugin attends to a prompt itself, in the layers that see all of it.
    sparse_prefill_calls: int = 0

    def prepared_index(self, layer: int, batch: DecodeBatch) -> ClusterIndex:
        """The layer's cluster index, fitted, built or brought up to date for one of the step's batches."""
        held = self.cache.layers[layer]
        return held.clusters.prepare(held.storage.view, batch, self.state.queries[layer], self.call.rotation_of(layer))

    def finish(self) -> None:
        """Count the step, and commit it to the cache."""
        num_layers = len(self.cache.layers)
        if self.dense_reason is not None:
            self.stats.sparse_prefill_calls += self.sparse_prefill_calls
            self.stats.count_dense(self.dense_reason, num_layers - self.sparse_prefill_calls)
        else:
            calls = len(self.sparse_layers) * len(self.batches)
            self.stats.count_sparse(self.batches[0].backend, self.backend_reason, calls)
            self.stats.count_dense(SLIDING_WINDOW, num_layers - len(self.sparse_layers))
        if self.is_decode:
            self.stats.count_decode_step(self.eager_reason)
        self.cache.commit(replace(self.state, queries=tuple(self.queries)) if self.queries else self.state)
