"""The replay back end: the decode steps of one answer, from a CUDA graph.

A step that finds the cache's tensors new is a warm-up, which runs outside a graph, and the next step is captured. A
graph lasts for one answer at most, so it can't outlive the weights and adapters that it was captured with.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from openattn_plugin.attention.checks import REPLAYED_PERIOD, check, layers_to_keep
from openattn_plugin.attention.cuda_graphs import Recorder
from openattn_plugin.attention.metadata import StepMetadata
from openattn_plugin.cluster_index.batch import DecodeBatch

# From a layer's new query, its new key and value, each (batch, heads, head dim), and the scale, to its output.
Attend = Callable[[Tensor, tuple[Tensor, Tensor], float], Tensor]
# The model's decode step: from its inputs by name, and each layer's attention, to the hidden states.
ModelStep = Callable[[dict[str, Tensor], Sequence[Attend]], Tensor]


class Replayer:
    def __init__(self, model_step: ModelStep, recorder: Recorder) -> None:
        self._model_step, self._recorder = model_step, recorder
        self._replay: Callable[[], Tensor] | None = None
        self._inputs: dict[str, Tensor] = {}  # The graph reads each step's own values from these, and from the lengths.
        self._seq_lens = torch.empty(0)
        self._captured: list[weakref.ref[Any]] = []  # What else the graph points to. It must be free to go.
        self._capacity = 0  # The tokens that each of those layers has room for.
        self._ready_len = 0  # The length for which the last step left every index ready, if it did.
        self._kept: dict[int, tuple[Tensor, float]] = {}  # Some layers' last queries with their outputs, and scales.

    def run(self, step: StepMetadata, inputs: dict[str, Tensor]) -> Tensor:
        """The last hidden states. The kernels store the new keys and values themselves."""
        token_ids, seq_len = step.call.token_ids, step.state.history.length
        batch = step.batches[0] if step.batches else None
        if self._is_graph_valid(step, batch) and inputs.keys() == self._inputs.keys():
            torch._foreach_copy_(list(self._inputs.values()), list(inputs.values()))
            self._seq_lens.fill_(seq_len)
            self._replay = self._replay or self._recorder.capture(self._work(step, batch))
            hidden = self._replay().clone()
        else:
            self.drop_graph()
            self._inputs = {name: x.clone(memory_format=torch.contiguous_format) for name, x in inputs.items()}
            self._seq_lens = token_ids.new_full((len(token_ids),), seq_len, dtype=torch.int32)
            for n, layer in enumerate(step.cache.layers):
                layer.storage.reserve(seq_len - 1, seq_len)
                if batch and n in step.sparse_layers:
                    step.prepared_index(n, batch)
            self._captured = list(map(weakref.ref, _pointed_to(step)))
            self._capacity = min(layer.storage.view.shape[2] for layer in step.cache.layers)
            hidden = self._recorder.warm_up(self._work(step, batch))
            step.eager_reason = "the step before a capture"
        if batch:
            next_lens = (seq_len + 1,) * len(token_ids)
            spare_steps = min(step.cache.layers[n].clusters.count_launched_step(next_lens) for n in step.sparse_layers)
            self._ready_len = seq_len + 1 if spare_steps > 0 else 0
            turn, wait = divmod(step.stats.next_turn("replayed step"), REPLAYED_PERIOD)
            if not wait:
                n, (kept, scale) = list(self._kept.items())[turn % len(self._kept)]
                check(step.stats, kept[0], kept[1], scale, step.cache.layers[n].storage.view, batch)
        return hidden

    def drop_graph(self) -> None:
        self._captured, self._replay, self._kept = [], None, {}

    def _is_graph_valid(self, step: StepMetadata, batch: DecodeBatch | None) -> bool:
        """The GPU is idle while this runs, at every step. The indexes move in step, so one speaks for all."""
        layers, needed = step.cache.layers, _pointed_to(step)
        return (
            len(needed) == len(self._captured)
            and all(map(operator.is_, map(operator.call, self._captured), needed))
            and self._capacity > step.cache.length
            and (batch is None or self._ready_len == step.state.history.length)
            and (batch is None or layers[step.sparse_layers[0]].clusters.is_ready_for(batch))
        )

    def _work(self, step: StepMetadata, batch: DecodeBatch | None) -> Callable[[], Tensor]:
        from openattn_plugin.kernels.dense import dense_step_triton

        attends: list[Attend] = []
        for n, (layer, queries) in enumerate(zip(step.cache.layers, step.state.queries, strict=True)):
            kv, index = layer.storage.view, layer.clusters.index
            if batch and index and n in step.sparse_layers:
                usage = step.stats.usage_for(queries.question[:, :, 0], kv.keys)
                attends.append(
                    partial(index.launch_step, kv=kv, batch=replace(batch, seq_lens=self._seq_lens), usage=usage)
                )
            else:
                tokens: dict[str, Any] = {"seq_lens": self._seq_lens, "valid_mask": step.state.history.mask_buffer}
                attends.append(partial(dense_step_triton, kv=kv, **tokens, window=step.cache.window(n)))
        self._kept = {}
        for n in layers_to_keep(step.sparse_layers, step.stats.next_turn("graph")) if batch else ():
            attends[n] = partial(_attend_and_keep, attends[n], self._kept, n)
        return partial(self._model_step, self._inputs, attends)


def _attend_and_keep(
    attend: Attend, kept: dict[int, Any], layer: int, q: Tensor, new_token: tuple[Tensor, Tensor], scale: float
) -> Tensor:
    """It keeps copies, since a compiled layer reuses the memory of both."""
    out = attend(q, new_token, scale)
    kept[layer] = torch.stack([q, out]), scale
    return out


def _pointed_to(step: StepMetadata) -> list[Any]:
    layers = step.cache.layers
    held: list[Any] = [step.state.history.mask_buffer, *[layer.storage.view.keys for layer in layers]]
    return held + [layers[n].clusters.index for n in step.sparse_layers] if step.batches else held
