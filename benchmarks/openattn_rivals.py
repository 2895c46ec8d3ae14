"""Other ways to read part of a KV cache, for comparison. They are slow, and only their quality counts.

A rival's `size` is the share of dense attention's bytes that it reads in 16 bits. Like `default`, each chooses once for
a KV head, and always reads the first 4 tokens and the last 16. None has proxies.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import openattn_plugin as openattn
from openattn_plugin.attention import eager
from openattn_plugin.attention.metadata import StepMetadata
from openattn_plugin.cli.comparison import Method

_our_attend = eager.attend
_SINK, _RECENT, _PAGE = 4, 16, 16


def _window(q: Tensor, keys: Tensor) -> Tensor:
    return torch.arange(keys.shape[2], dtype=q.dtype, device=q.device).expand(keys.shape[:3])


def _oracle(q: Tensor, keys: Tensor) -> Tensor:
    """The true weights. What it would take to know them isn't counted."""
    return (q @ keys.mT).softmax(-1).sum(2)


def _page_bounds(q: Tensor, keys: Tensor) -> Tensor:
    """As in Quest (arXiv 2406.10774): the most that a logit can be, given a page's least and greatest coordinates."""
    seq_len = keys.shape[2]
    pages = keys[:, :, : seq_len // _PAGE * _PAGE].unflatten(2, (-1, _PAGE))
    bounds = q.clamp(min=0) @ pages.amax(3).mT + q.clamp(max=0) @ pages.amin(3).mT
    return F.pad(bounds.log_softmax(-1).amax(2).repeat_interleave(_PAGE, -1), (0, seq_len % _PAGE), value=math.inf)


# How each ranks tokens, and the share of the bytes that this costs: a page's bounds are as large as one of its tokens.
RIVALS = {"page bounds": (_page_bounds, 1 / _PAGE), "sink and window": (_window, 0), "oracle top-k": (_oracle, 0)}


def _attend(
    rank: Callable[[Tensor, Tensor], Tensor],
    share: float,
    step: StepMetadata,
    layer: int,
    q: Tensor,
    scale: float,
) -> Tensor | None:
    """In place of the eager back end."""
    if step.dense_reason is not None:
        return _our_attend(step, layer, q, scale)
    kv, outputs = step.cache.layers[layer].storage.view, []
    for batch, query in zip(step.batches, q.unbind(2), strict=True):
        seq_len, grouped = batch.host_lens[0], query.float().unflatten(1, (kv.shape[1], -1)) * scale
        ranks = rank(grouped, kv.keys[:, :, :seq_len].float()).clone()
        ranks[..., :_SINK] = ranks[..., -_RECENT:] = math.inf
        positions = ranks.topk(int(share * seq_len), sorted=False).indices
        weights = (grouped @ kv.gather(kv.keys, positions).float().mT).softmax(-1)
        outputs.append((weights @ kv.gather(kv.values, positions).float()).flatten(1, 2).to(q.dtype))
    return torch.stack(outputs, dim=1)


def _start(name: str, size: float, model: Any, sparse_questions: bool = False) -> openattn.Run:
    (rank, overhead), undo = RIVALS[name], ExitStack()
    run = undo.enter_context(openattn.apply(model, size - overhead, backend="torch", sparse_questions=sparse_questions))
    undo.enter_context(mock.patch.object(eager, "attend", partial(_attend, rank, size - overhead)))
    shares = {"rows_read": size - overhead, "bytes_read": size, "bytes_read_in_16_bits": size}
    return openattn.Run(lambda: replace(run.report(), **shares), undo.close)


def rivals_at(sizes: list[float]) -> list[Method]:
    return [
        Method(name, size - overhead, None, partial(_start, name, size))
        for name, (_, overhead) in RIVALS.items()
        for size in sizes
        if size > overhead
    ]
