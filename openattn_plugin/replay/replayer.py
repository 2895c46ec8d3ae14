"""The decode steps of one answer.

A step that finds the cache's tensors new runs compiled, and the next is captured. A graph lasts for one answer at most,
so it can't outlive the weights and adapters that it was captured with.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from openattn_plugin.cache import OpenAttentionCache
from openattn_plugin.layer import Context
from openattn_plugin.replay.compiled import decoder_step
from openattn_plugin.replay.graphs import Recorder
from openattn_plugin.report import Tally


class Replayer:
    def __init__(self, decoder: Any, cache: OpenAttentionCache, tally: Tally, recorder: Recorder) -> None:
        self._decoder, self._cache, self._tally, self._recorder = decoder, cache, tally, recorder
        self._replay: Callable[[], Tensor] | None = None
        self._inputs = torch.empty(0)
        self._known: list[weakref.ref[Any]] = []  # What the graph points to. It must be free to go.

    def step(self, token_ids: Tensor, positions: Tensor, context: Context | None) -> Tensor:
        """The last hidden states for the ledger's last tokens, dense if there is no `context`.

        If it raises, the layers hold the rows that they held before.
        """
        layers, length = self._cache.layers, self._cache.ledger.length - 1
        try:
            is_known = all(layer.is_ready(context) for layer in layers) and self._is_known(context)
            hidden = (self._replayed if is_known else self._rehearsed)(token_ids, positions, context)
            for layer in layers:
                layer.count_step(context)
        except BaseException:
            self.drop_graph()
            for layer in layers:
                layer.undo_step(length)
            raise
        self._tally.count_step(None if is_known else "the step before a capture")
        return hidden

    def drop_graph(self) -> None:
        self._known, self._replay = [], None

    def _held(self, context: Context | None) -> list[Any]:
        held: list[Any] = [self._cache.ledger.is_real, *(layer.storage.keys for layer in self._cache.layers)]
        return held if context is None else held + [layer.index for layer in self._cache.layers]

    def _is_known(self, context: Context | None) -> bool:
        held = self._held(context)
        return len(held) == len(self._known) and all(own() is x for own, x in zip(self._known, held, strict=True))

    def _work(self, context: Context | None) -> Callable[[], Tensor]:
        layers, is_real = self._cache.layers, self._cache.ledger.is_real
        if context is None:
            attends = [partial(layer.launch_dense, is_real) for layer in layers]
        else:
            usage = self._tally.usage_for(layers[0].queries.question[:, :, 0], layers[0].storage.keys)
            attends = [partial(layer.launch_sparse, context, usage) for layer in layers]
        return partial(decoder_step, self._decoder, self._inputs[0], self._inputs[1], attends)

    def _rehearsed(self, token_ids: Tensor, positions: Tensor, context: Context | None) -> Tensor:
        self.drop_graph()
        self._inputs = torch.stack([token_ids.long(), positions.expand_as(token_ids)])
        for layer in self._cache.layers:
            layer.get_ready(context)
        self._known = list(map(weakref.ref, self._held(context)))
        return self._recorder.rehearse(self._work(context))

    def _replayed(self, token_ids: Tensor, positions: Tensor, context: Context | None) -> Tensor:
        torch.stack([token_ids.long(), positions.expand_as(token_ids)], out=self._inputs)
        self._replay = self._replay or self._recorder.capture(self._work(context))
        return self._replay().clone()
