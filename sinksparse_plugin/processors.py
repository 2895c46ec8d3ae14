"""The attention processor that stands in for a stock one, and the swapping of the two."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sinksparse_plugin.adapters import adapted_transformers
from sinksparse_plugin.adapters.base import Adapter, Call
from sinksparse_plugin.ops.tiling import tiling
from sinksparse_plugin.processor_access import attention_modules, get_processors, set_attn_processor
from sinksparse_plugin.settings import Settings
from sinksparse_plugin.tracking import CallTracker


class LayerInput:
    """One call of one layer, in the operators' terms. Nothing runs until it is asked for."""

    def __init__(
        self,
        adapter: Adapter,
        call: Call,
        attn: Any,
        hidden_states: Tensor,
        padding: Tensor | None,
        rotary: Any,
        run_stock: Callable[[], Tensor],
    ) -> None:
        self.call, self.key_mask, self.run_stock = call, padding, run_stock
        self.exact_tokens = hidden_states.shape[1] - math.prod(call.grid)
        self._adapter, self._attn, self._hidden_states, self._rotary = adapter, attn, hidden_states, rotary

    def order(self, settings: Settings) -> Tensor | None:
        """The model's position of each token in the settings' order, if the two differ."""
        if settings.order == "rows":
            return None
        return tiling(self.call.grid, settings.block_size, self._hidden_states.shape[1], self._hidden_states.device)

    def project(self, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values in the settings' order: (batch, heads, tokens, head size)."""
        hidden_states, rotary = self._hidden_states, self._rotary
        if (order := self.order(settings)) is not None:  # Before the projections, it is one tensor and not three.
            hidden_states = hidden_states.index_select(1, order)
            rotary = rotary[:, order] if isinstance(rotary, Tensor) else tuple(part[:, order] for part in rotary)
        q, k, v = (x.transpose(1, 2) for x in self._adapter.project(self._attn, hidden_states, rotary))
        return q.to(v.dtype), k.to(v.dtype), v  # Under autocast the norms give float32.

    def project_out(self, x: Tensor) -> Tensor:
        for module in self._attn.to_out:
            x = module(x)
        return x

    def finish(self, out: Tensor) -> Tensor:
        """The layer's output, from attention's (batch, heads, tokens, head size) in the model's order."""
        return self.project_out(out.transpose(1, 2).flatten(2))


class Handler(ABC):
    """What the processors of one transformer do with their calls."""

    @abstractmethod
    def attend(self, layer: int, inputs: LayerInput) -> Tensor | None:
        """The layer's output, or None to run the stock processor."""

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
        run_stock = partial(self.stock, attn, hidden_states, encoder_hidden_states, attention_mask, freqs_cis)
        out = self._attend(attn, hidden_states, attention_mask, freqs_cis, run_stock)
        return run_stock() if out is None else out

    @torch.compiler.disable
    def _attend(self, *inputs: Any) -> Tensor | None:
        tracker, handler = self.shared.tracker, self.shared.handler
        call = tracker.call if self._parallel_config is None else "context parallelism is not supported"
        if isinstance(call, str):
            handler.note_dense(call)
            return None
        return handler.attend(self.layer, LayerInput(tracker.adapter, call, *inputs))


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
