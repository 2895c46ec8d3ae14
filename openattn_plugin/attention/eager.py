"""The eager back end: the model runs its own forward pass, and calls this once for each layer."""

import math
from functools import partial

import torch
from torch import Tensor

from openattn_plugin.attention.checks import EAGER_PERIOD, check
from openattn_plugin.attention.metadata import StepMetadata
from openattn_plugin.attention.prefill_plan import PrefillPlan
from openattn_plugin.cluster_index.queries import QueryMemory
from openattn_plugin.prefill.attention import attend_by_sequence, attend_densely, attend_sparsely
from sparseattn_core.backends import choose_backend
from sparseattn_core.errors import UnsupportedError


def attend(step: StepMetadata, layer: int, q: Tensor, scale: float) -> Tensor | None:
    """The layer's output (batch, tokens, heads, head dim), or None if the model's dense attention must give it.

    `q` is (batch, heads, tokens, head dim), after RoPE. The layer has written the step's keys and values to the cache.
    """
    if step.queries is not None:
        memory = step.state.queries[layer] if step.state.queries else QueryMemory.empty(q)
        history, positions = step.state.history, step.call.positions
        if positions is None:
            positions = torch.arange(history.length - q.shape[2], history.length, device=q.device)
        step.queries.append(memory.with_queries(q, positions, history.valid_mask, step.call.rotation_of(layer)))
    if step.prefill and (step.cache.window(layer) or math.inf) >= step.state.history.length:
        return _attend_to_prompt(step, step.prefill, layer, q, scale)
    if step.dense_reason is not None or layer not in step.sparse_layers:
        return None
    kv, outputs = step.cache.layers[layer].storage.view, []
    with torch.no_grad():
        for batch, query in zip(step.batches, q.unbind(2), strict=True):
            batch, usage = batch.to(q.device), step.stats.usage_for(query, kv.keys)
            outputs.append(step.prepared_index(layer, batch).attend(query, scale, kv, batch, usage)[:, None])
            if step.stats.next_turn("eager call") % EAGER_PERIOD == 0:
                check(step.stats, query, outputs[-1][:, 0], scale, kv, batch)
    output = torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]
    if q.requires_grad:
        output = output.detach().requires_grad_()
        output.register_hook(_refuse_gradient)
    return output


def _attend_to_prompt(step: StepMetadata, plan: PrefillPlan, layer: int, q: Tensor, scale: float) -> Tensor:
    attend = partial(attend_densely, scale=scale)
    if plan.is_sparse:
        backend, reason = choose_backend(plan.backend, q)
        step.stats.note_backend(backend, reason)
        step.sparse_prefill_calls += 1
        count = step.stats.count_mask
        attend = partial(attend_sparsely, scale=scale, density=plan.density, backend=backend, count=count)
    k, v = step.cache.layers[layer].storage.read(0, step.state.history.length)
    return attend_by_sequence(q, k, v, plan.spans, attend)


def _refuse_gradient(gradient: Tensor) -> None:
    raise UnsupportedError("A sparse decode step has no gradient. Use budget=1.0, or remove the plugin.")
