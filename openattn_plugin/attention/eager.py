"""The eager back end: the model runs its own forward pass, and calls this once for each layer."""

import torch
from torch import Tensor

from openattn_plugin.attention.checks import EAGER_PERIOD, check
from openattn_plugin.attention.metadata import StepMetadata
from openattn_plugin.cluster_index.queries import QueryMemory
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


def _refuse_gradient(gradient: Tensor) -> None:
    raise UnsupportedError("A sparse decode step has no gradient. Use budget=1.0, or remove the plugin.")
