"""Other ways to read part of a KV cache, for comparison. They are slow, and only their quality counts.

A rival's `size` is the share of dense attention's bytes that it reads in 16 bits. Like `default`, each chooses once for
a KV head, and always reads the first 4 rows and the last 16. None has proxies.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin import Report, Run, Settings
from openattn_plugin.adapter import Adapter
from openattn_plugin.cache import OpenAttentionCache
from openattn_plugin.commands.comparison import Method
from openattn_plugin.layer import Context, OpenAttentionLayer
from openattn_plugin.layer_steps import Step
from openattn_plugin.ops.gathering import gather_rows
from openattn_plugin.report import Tally
from openattn_plugin.steps import Stepper

_SINK, _RECENT, _PAGE = 4, 16, 16


def _window(q: Tensor, keys: Tensor) -> Tensor:
    return torch.arange(keys.shape[2], dtype=q.dtype, device=q.device).expand(keys.shape[:3])


def _oracle(q: Tensor, keys: Tensor) -> Tensor:
    """The true weights. What it would take to know them isn't counted."""
    return (q @ keys.mT).softmax(-1).sum(2)


def _page_bounds(q: Tensor, keys: Tensor) -> Tensor:
    """As in Quest (arXiv 2406.10774): the most that a logit can be, given a page's least and greatest coordinates."""
    rows = keys.shape[2]
    pages = keys[:, :, : rows // _PAGE * _PAGE].unflatten(2, (-1, _PAGE))
    bounds = q.clamp(min=0) @ pages.amax(3).mT + q.clamp(max=0) @ pages.amin(3).mT
    return F.pad(bounds.log_softmax(-1).amax(2).repeat_interleave(_PAGE, -1), (0, rows % _PAGE), value=math.inf)


# How each ranks rows, and the share of the bytes that this costs: a page's bounds are as large as one of its rows.
RIVALS = {"page bounds": (_page_bounds, 1 / _PAGE), "sink and window": (_window, 0), "oracle top-k": (_oracle, 0)}


@dataclass(eq=False)
class _RivalStepper(Stepper):
    rank: Callable[[Tensor, Tensor], Tensor]

    def _record(self, cache: OpenAttentionCache, keywords: dict[str, Any]) -> Step:
        ours = super()._record(cache, keywords)

        def step(layer: int, q: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
            with mock.patch.object(own := cache.layers[layer], "decode", partial(self._decode, own)):
                return ours(layer, q, kwargs)

        return step

    def _decode(self, own: OpenAttentionLayer, q: Tensor, scale: float, context: Context, usage: Tensor) -> Tensor:
        storage, grouped = own.storage, q.float().unflatten(1, (own.storage.keys.shape[1], -1)) * scale
        ranks = self.rank(grouped, storage.in_use()[0].float()).clone()
        ranks[..., :_SINK] = ranks[..., -_RECENT:] = math.inf
        rows = ranks.topk(int(self.budget * storage.length), sorted=False).indices
        weights = (grouped @ gather_rows(storage.keys, rows).mT).softmax(-1)
        return (weights @ gather_rows(storage.values, rows)).flatten(1, 2).to(q.dtype)


class _RivalTally(Tally):
    def __init__(self, rows: float, size: float) -> None:
        super().__init__(Settings.from_preset())
        self._shares = {"rows_read": rows, "bytes_read": size, "bytes_read_in_16_bits": size}

    def report(self) -> Report:
        return replace(super().report(), **self._shares)


def _start(name: str, size: float, model: Any, sparse_questions: bool = False) -> Run:
    (rank, overhead), adapter = RIVALS[name], Adapter(model)
    options = None, "torch", sparse_questions, False, _RivalTally(size - overhead, size), rank
    return Run(_RivalStepper(adapter, adapter.fingerprint(), Settings.from_preset(), size - overhead, *options))


def rivals_at(sizes: list[float]) -> list[Method]:
    return [
        Method(name, size - overhead, None, partial(_start, name, size))
        for name, (_, overhead) in RIVALS.items()
        for size in sizes
        if size > overhead
    ]
