"""Deciding, before each forward step, whether its attention is sparse, and whether it can be replayed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from openattn_plugin.attention.break_even import build_next_layer, reason_to_stay_dense
from openattn_plugin.attention.metadata import SLIDING_WINDOW, StepInput, StepMetadata
from openattn_plugin.attention.prefill_plan import PrefillOptions
from openattn_plugin.attention.report import Stats
from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.geometry import Geometry
from openattn_plugin.cluster_index.layout import READ_ALL, Budget, choose_layout, least_weight
from openattn_plugin.cluster_index.rope import Rotation
from openattn_plugin.kernels.constants import HEAD_DIMS
from openattn_plugin.kv_cache.cache import KVCache, LayerCache
from openattn_plugin.kv_cache.state import CacheState
from openattn_plugin.prefill.selection import DENSE_TOKENS
from openattn_plugin.settings import Settings
from sparseattn_core.backends import Backend, choose_backend

_CUSTOM_MASK = "the attention mask is a custom one"


@dataclass(eq=False)
class Planner:
    """It holds the options of one `apply`."""

    settings: Settings
    budget: Budget = None
    geometry: Geometry | None = None
    backend: Backend = "auto"
    sparse_questions: bool = False
    local_heads: slice = field(default_factory=lambda: slice(None))  # Under tensor parallelism, this process's.
    prefill: PrefillOptions = field(default_factory=PrefillOptions)

    def __post_init__(self) -> None:
        self.stats = Stats(self.settings)

    def plan(self, cache: KVCache, call: StepInput) -> StepMetadata:
        """Begin a step. The caller runs it, and then calls its `finish`, or the cache's `roll_back`.

        Under the automatic budget, this may also build one layer's index.
        """
        cache.state.history.require_fit(call.token_ids, call.mask)
        num_new, input_len = call.token_ids.shape[1], call.request.input_len if call.request else 0
        is_decode = num_new == 1 and cache.length >= max(input_len, 1) and bool(cache.state.queries)
        cache.begin_step()
        state, is_mask_edited = _next_state(cache, call, is_decode)
        step = StepMetadata(cache, state, self.stats, call, is_decode)

        # A draft's check stays dense: each rejection would have the index built again.
        is_draft = 0 < input_len <= cache.length
        if not is_decode and (not self.sparse_questions or state.prompt_lens is None or is_draft):
            step.dense_reason, step.eager_reason = "prefill", "it decodes nothing"
            step.queries = [] if state.prompt_lens is None else None
            step.prefill = None if is_draft else self.prefill.plan(state, num_new, call.prompt, self.backend)
            if step.prefill and step.prefill.is_sparse and call.prompt:
                length = state.history.length
                step.state = replace(state, sparse_len=min(length, length + call.prompt.to_come - DENSE_TOKENS))
            return step
        # A model whose steps can be replayed is on one device and has one head size, so one layer speaks for all.
        backend, step.backend_reason = self._choose_backend(cache.layers if call.eager_reason else cache.layers[:1])
        step.eager_reason = _reason_for_eager(step, call)
        step.dense_reason = self._reason_for_dense(state, call, is_mask_edited) or self._plan_sparse(
            step, call, backend
        )
        return step

    def index_document(self, cache: KVCache, rotation_of: Callable[[int], Rotation]) -> None:
        """Fit clusters to all that the cache holds, and make that its document."""
        cache.commit(state := self._with_geometry(cache, cache.state))
        batch = self._batch(state, state.history.length, state.history.num_valid, self._choose_backend(cache.layers)[0])
        is_quick = batch.backend == "triton" and self.settings.search == "two_level"
        to_build = cache.layers_that_see(cache.length) if is_quick else ()
        if self.budget != 1 and any(layout != READ_ALL for layout in batch.layouts):
            for n, (layer, queries) in enumerate(zip(cache.layers, state.queries, strict=True)):
                # Kernels build the rest of the index in a moment, which spares the first question that wait.
                kv, build = layer.storage.view, layer.clusters.prepare if n in to_build else layer.clusters.refit
                build(kv, batch.to(kv.keys.device), queries, rotation_of(n))
        cache.mark_document(cache.length)

    def _choose_backend(self, layers: list[LayerCache]) -> tuple[Backend, str | None]:
        """The Triton kernels or the PyTorch path, with the reason if it is the second."""
        one_of_each_kind = {((keys := x.storage.view.keys).device, keys.shape[3]): keys for x in layers}.values()
        with torch.no_grad():
            reason = self.settings.unsupported_reason()
            choices = [
                choose_backend(self.backend, keys, unsupported_reason=reason, head_dims=HEAD_DIMS)
                for keys in one_of_each_kind
            ]
        return min(choices, key=lambda choice: choice[0] == "triton")

    def _reason_for_dense(self, state: CacheState, call: StepInput, is_mask_edited: bool) -> str | None:
        if self.budget == 1:
            return "the budget is 1"
        if state.first_custom_mask is not None:
            return _CUSTOM_MASK
        if is_mask_edited:  # A mask that changes at every step would have the clusters fitted at every step.
            return "the attention mask has changed for earlier tokens"
        return "the attention weights are asked for" if call.needs_weights else None

    def _plan_sparse(self, step: StepMetadata, call: StepInput, backend: Backend) -> str | None:
        """Give the step its batches, or else the reason why it is dense after all."""
        step.sparse_layers = step.cache.layers_that_see(step.state.history.length)
        if not step.sparse_layers:
            return SLIDING_WINDOW
        step.state = self._with_geometry(step.cache, step.state)
        history, is_replayed = step.state.history, step.eager_reason is None
        batch = self._batch(step.state, history.length, history.num_valid, backend)
        if self.budget is None and (reason := reason_to_stay_dense(step, batch, is_replayed)):
            return reason
        if all(layout == READ_ALL for layout in batch.layouts):
            return "the context is too short for the budget"
        if self.budget is None and is_replayed and build_next_layer(step, batch):
            return "the index is being built, a layer at each step"
        if call.token_ids.shape[1] > 1:  # Each token is read as it would be in a step of its own.
            counts = history.valid_mask.cumsum(-1)[:, step.cache.length : -1].T.tolist()
            for seq_len, num_valid in enumerate(counts, start=step.cache.length + 1):
                step.batches.append(self._batch(step.state, seq_len, tuple(num_valid), backend))
        step.batches.append(batch)
        return None

    def _with_geometry(self, cache: KVCache, state: CacheState) -> CacheState:
        return state if self.geometry is None else cache.with_geometry(state, self.geometry, self.local_heads)

    def _batch(self, state: CacheState, seq_len: int, num_valid: tuple[int, ...], backend: Backend) -> DecodeBatch:
        pairs = zip(num_valid, state.prompt_lens or num_valid, strict=True)
        layouts = tuple(choose_layout(count, prompt_len, self.budget, self.settings) for count, prompt_len in pairs)
        options = self.settings, backend, least_weight(self.budget)
        return DecodeBatch.of(state.history.mask_buffer, seq_len, num_valid, layouts, *options)


def _next_state(cache: KVCache, call: StepInput, is_decode: bool) -> tuple[CacheState, bool]:
    """The state with the new tokens, and whether the call's mask has changed for earlier ones."""
    state, new_mask, is_mask_edited = cache.state, None, False
    if call.has_custom_mask:
        if state.first_custom_mask is None:
            state = replace(state, first_custom_mask=cache.length)
    elif not (is_decode and call.request):  # Looking at a mask waits for the device.
        new_mask = None if call.mask is None else call.mask[:, cache.length :]
        if is_mask_edited := not state.history.has_mask(call.mask):
            cache.drop_clusters(state := state.with_edited_mask(call.mask))
    prompt_lens = state.history.num_valid if is_decode and state.prompt_lens is None else state.prompt_lens
    history = state.history.appended(call.token_ids, new_mask)
    return replace(state, history=history, prompt_lens=prompt_lens), is_mask_edited


def _reason_for_eager(step: StepMetadata, call: StepInput) -> str | None:
    if not step.is_decode:
        return "it decodes nothing"
    if call.eager_reason:
        return call.eager_reason
    if step.state.first_custom_mask is not None:
        return _CUSTOM_MASK
    return step.backend_reason and f"the kernels can't run, since {step.backend_reason}"
