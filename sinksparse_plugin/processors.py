"""The attention processor that stands in for a stock one, and the swapping of the two."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sinksparse_plugin.adapters import adapted_transformers
from sinksparse_plugin.adapters.base import Adapter, Call
from sinksparse_plugin.processor_access import attention_modules, get_processors, set_attn_processor
from sinksparse_plugin.tracking import CallTracker


class LayerInput:
    """One call of one layer, in the operators' terms. The projections run only if they are asked for."""

    def __init__(
        self, adapter: Adapter, call: Call, attn: Any, hidden_states: Tensor, padding: Tensor | None, rotary: Any
    ) -> None:
        self.call = call
        self.exact_tokens = hidden_states.shape[1] - math.prod(call.grid)
        self.key_mask = padding
        self._project = lambda: adapter.project(attn, hidden_states, rotary)

    def project(self) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values: (batch, heads, tokens, head size)."""
        q, k, v = (x.transpose(1, 2) for x in self._project())
        return q.to(v.dtype), k.to(v.dtype), v  # Under autocast the norms give float32.


class Handler(ABC):
    """What the processors of one transformer do with their calls."""

    @abstractmethod
    def attend(self, layer: int, inputs: LayerInput) -> Tensor | None:
        """The attention output (batch, heads, tokens, head size), or None to run the stock processor."""

    @abstractmethod
    def note_dense(self, reason: str) -> None:
        """A call that no mask could describe is about to run through the stock processor."""


class _Shared:
    """What the processors of one transformer share. Only they refer to it, so the hooks go when they do."""

    def __init__(self, adapter: Adapter, handler: Handler) -> None:
        self.tracker = CallTracker(adapter)
        self.handler = handler
        self.is_retired = False
        weakref.finalize(self, self.tracker.detach)


class SinkSparseProcessor:
    """Hands one layer's calls to a handler, and the dense ones to the processor that it replaced."""

    def __init__(self, shared: _Shared, layer: int, replaced: Any) -> None:
        self.shared = shared
        self.layer = layer
        self.replaced = replaced
        self.stock: Any = replaced.stock if isinstance(replaced, SinkSparseProcessor) else replaced

    # diffusers sets these two on whichever processor is installed. Dense calls, now and after a restore, need them.
    @property
    def _attention_backend(self) -> Any:
        return getattr(self.stock, "_attention_backend", None)

    @_attention_backend.setter
    def _attention_backend(self, backend: Any) -> None:
        self.stock._attention_backend = backend

    @property
    def _parallel_config(self) -> Any:
        return getattr(self.stock, "_parallel_config", None)

    @_parallel_config.setter
    def _parallel_config(self, config: Any) -> None:
        self.stock._parallel_config = config

    def attach_hooks(self, model: Any) -> None:
        self.shared.tracker.attach(model)

    def detach_hooks(self) -> None:
        self.shared.tracker.detach()

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        freqs_cis: Any = None,  # Z-Image passes the rotary position by this name, and Wan in this place.
    ) -> Tensor:
        out = self._attend(attn, hidden_states, attention_mask, freqs_cis)
        if out is None:
            return self.stock(attn, hidden_states, encoder_hidden_states, attention_mask, freqs_cis)
        for module in attn.to_out:
            out = module(out)
        return out

    @torch.compiler.disable
    def _attend(self, attn: Any, hidden_states: Tensor, padding: Tensor | None, rotary: Any) -> Tensor | None:
        tracker, handler = self.shared.tracker, self.shared.handler
        call = tracker.call if self._parallel_config is None else "context parallelism is not supported"
        if isinstance(call, str):
            handler.note_dense(call)
            return None
        out = handler.attend(self.layer, LayerInput(tracker.adapter, call, attn, hidden_states, padding, rotary))
        return None if out is None else out.transpose(1, 2).flatten(2)


def make_processors(target: Any, handler_of: Callable[[str], Handler]) -> dict[str, Any]:
    """A full dict for `set_attn_processor`: ours in the sparse layers, and the present ones elsewhere.

    The hooks are attached now, because diffusers' own `set_attn_processor` tells a processor nothing.
    """
    ours = {}
    for name, (model, adapter) in adapted_transformers(target).items():
        shared = _Shared(adapter, handler_of(name))
        shared.tracker.attach(model)
        for layer, attn in enumerate(adapter.layers(model)):
            ours[attn] = SinkSparseProcessor(shared, layer, attn.processor)
    return {key: ours.get(attn, attn.processor) for key, (attn, _) in attention_modules(target).items()}


class Swap:
    """Processors that are installed until `undo`. Swaps may nest, and be undone in any order."""

    def __init__(self, target: Any, processors: dict[str, Any]) -> None:
        self._target = target
        self._installed = [p for p in processors.values() if isinstance(p, SinkSparseProcessor)]
        set_attn_processor(target, processors)

    def undo(self) -> None:
        if not self._installed:
            return
        for processor in self._installed:
            processor.shared.is_retired = True
        present = get_processors(self._target)
        set_attn_processor(self._target, {key: _first_in_force(processor) for key, processor in present.items()})
        self._installed, self._target = [], None


def _first_in_force(processor: Any) -> Any:
    while isinstance(processor, SinkSparseProcessor) and processor.shared.is_retired:
        processor = processor.replaced
    return processor
