"""What each layer does in an eager forward call. Each is a `Step`, once it has its first arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from openattn_plugin.cache import OpenAttentionCache
from openattn_plugin.layer import Context
from openattn_plugin.report import Tally
from sparseattn_core.errors import UnsupportedError

# From a layer's number, queries and attention keywords to its output, or None for stock attention.
Step = Callable[[int, Tensor, dict[str, Any]], Tensor | None]


def dense_step(tally: Tally, reason: str, layer: int, q: Tensor, kwargs: dict[str, Any]) -> None:
    tally.dense_calls[reason] += 1


def prefill_step(
    tally: Tally, cache: OpenAttentionCache, frequencies: Tensor, layer: int, q: Tensor, kwargs: dict[str, Any]
) -> None:
    tally.dense_calls["prefill"] += 1
    if cache.prompt_rows is None:
        cache.layers[layer].observe(q, kwargs["position_ids"], cache.ledger.is_real, frequencies)


def sparse_step(
    tally: Tally,
    cache: OpenAttentionCache,
    contexts: list[Context],
    backend_reason: str | None,
    layer: int,
    q: Tensor,
    kwargs: dict[str, Any],
) -> Tensor | None:
    """(batch, tokens, heads, head size). Each of several tokens sees the storage as if it were the last."""
    own, outs = cache.layers[layer], []
    if own.is_sliding:
        tally.dense_calls["the layer has a sliding window"] += 1
        return None
    first = own.storage.length - len(contexts)
    for token, (context, query) in enumerate(zip(contexts, q.unbind(2), strict=True)):
        if len(contexts) > 1:
            own.storage.resize(first + token + 1)
        tally.count_sparse(1, context.backend, backend_reason)
        outs.append(own.decode(query, kwargs["scaling"], context, tally.usage_for(query, own.storage.keys))[:, None])
    out = torch.cat(outs, dim=1) if len(outs) > 1 else outs[0]
    if q.requires_grad:
        out.requires_grad_().register_hook(_refuse_gradient)
    return out


def _refuse_gradient(gradient: Tensor) -> None:
    raise UnsupportedError("A sparse decode step has no gradient. Use budget=1.0, or remove the plugin.")
