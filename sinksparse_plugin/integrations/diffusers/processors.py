"""The attention processor that stands in for a stock one, and the swapping of the two."""

import math
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.attention.handlers import Attender, Handler, Heads, Watcher
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.integrations.diffusers import compiling
from sinksparse_plugin.integrations.diffusers.adapters import adapted_transformers
from sinksparse_plugin.integrations.diffusers.adapters.base import Adapter, project_out
from sinksparse_plugin.integrations.diffusers.parallel import Exchange, ulysses_group
from sinksparse_plugin.integrations.diffusers.processor_access import (
    attention_modules,
    denoisers,
    get_processors,
    set_attn_processor,
)
from sinksparse_plugin.integrations.diffusers.tracking import CallTracker
from sparseattn_core.block_sparse.blocks import needs_gradients
from sparseattn_core.errors import UnsupportedError
from sparseattn_core.tickets import issue_ticket


class _Shared:
    """What the processors of one transformer share. Only they refer to it, so the hooks go when they do."""

    def __init__(self, adapter: Adapter, handler: Handler) -> None:
        self.tracker = CallTracker(adapter, handler.reason_for_dense)
        self.handler = handler
        self.is_retired = False
        weakref.finalize(self, self.tracker.detach)


class SinkSparseProcessor:
    """Hands one layer's calls to a handler, and the dense ones to the processor that it replaced."""

    def __init__(self, shared: _Shared, layer: int, replaced: Any) -> None:
        self.shared = shared
        self.layer = layer
        self.is_dense = layer in shared.handler.dense_layers  # A compiled block must not read the layer's number.
        self.replaced = replaced
        self.stock: Any = replaced.stock if isinstance(replaced, SinkSparseProcessor) else replaced
        self.ticket = issue_ticket(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy needs a ticket of its own."""
        vars(self).update(state, ticket=issue_ticket(self))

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
        freqs_cis: Any = None,  # Z-Image passes the RoPE by this name, and Wan in this place.
    ) -> Tensor:
        inputs = attn, hidden_states, encoder_hidden_states, attention_mask, freqs_cis
        if self.shared.tracker.current.is_dense or self.is_dense:
            if torch.compiler.is_compiling():
                return self.stock(*inputs) * compiling.note_dense(self.ticket, hidden_states.new_empty(0))
            self.note_dense()
            return self.stock(*inputs)
        if isinstance(self.shared.handler, Watcher):
            return self._watch(*inputs)
        projections = self.shared.tracker.adapter.project(attn, hidden_states, freqs_cis)
        if torch.compiler.is_compiling() and not needs_gradients(*projections[:-1]):
            out = compiling.attend_layer(self.ticket, attention_mask, *projections)
        else:
            out = self.attend(projections, attention_mask)
        return project_out(attn, out.flatten(2))

    def note_dense(self) -> None:
        call = self.shared.tracker.current.call
        if not self.shared.tracker.is_attached:  # diffusers' own setter tells a processor nothing.
            call = "the processors were removed, and set again on the transformer alone"
            warnings.warn(f"Sink-Sparse runs dense: {call}. Set them on the pipeline, or load them anew.", stacklevel=1)
        self.shared.handler.note_dense(call if isinstance(call, str) else "the layer was asked to be dense")

    @torch.compiler.disable
    def attend(self, projections: Projections, key_mask: Tensor | None) -> Tensor:
        handler, call = self.shared.handler, self.shared.tracker.current.call
        assert isinstance(handler, Attender)
        assert isinstance(call, Call)
        if (group := self.shared.tracker.current.group) is None:
            return handler.attend(self.layer, call, projections, key_mask, Heads())
        exchange = Exchange(group, math.prod(call.grid), projections.v.shape[2])
        heads = Heads(exchange.local_heads, exchange.gather_scores)
        out = handler.attend(self.layer, call, exchange.gather_tokens(projections), key_mask, heads)
        return exchange.gather_heads(out)

    def _watch(self, attn: Any, hidden_states: Tensor, context: Any, key_mask: Tensor | None, rope: Any) -> Tensor:
        handler, tracker = self.shared.handler, self.shared.tracker
        assert isinstance(handler, Watcher)
        assert isinstance(tracker.current.call, Call)
        if tracker.current.group is not None:
            raise UnsupportedError("Calibration can't run under context parallelism. Spread its prompts instead.")
        output = self.stock(attn, hidden_states, context, key_mask, rope)
        with torch.no_grad():
            projections = tracker.adapter.project(attn, hidden_states, rope)
            handler.watch(self.layer, tracker.current.call, projections, key_mask, output)
        return output


def make_processors(target: Any, handler_of: Callable[[str], Handler]) -> dict[str, Any]:
    """A full dict for `set_attn_processor`: ours in the sparse layers, and the present ones elsewhere.

    The hooks are attached now, because diffusers' own `set_attn_processor` tells a processor nothing.
    """
    ours, transformers = {}, adapted_transformers(target)
    for model, _ in transformers.values():
        ulysses_group(model)
    handlers = list(map(handler_of, transformers))  # Whatever is refused is refused before the first hook.
    for handler, (model, adapter) in zip(handlers, transformers.values(), strict=True):
        shared = _Shared(adapter, handler)
        shared.tracker.attach(model)
        for layer, attn in enumerate(adapter.layers(model)):
            ours[attn] = SinkSparseProcessor(shared, layer, attn.processor)
    return {key: ours.get(attn, attn.processor) for key, (attn, _) in attention_modules(target).items()}


class Swap:
    """Processors that are installed until `undo`. Swaps may nest, and be undone in any order."""

    def __init__(self, target: Any, processors: dict[str, Any]) -> None:
        self._models = weakref.WeakSet(denoisers(target).values())  # The pipeline may drop or replace them meanwhile.
        self._installed = [p for p in processors.values() if isinstance(p, SinkSparseProcessor)]
        set_attn_processor(target, processors)

    def undo(self) -> None:
        if not self._installed:
            return
        for processor in self._installed:
            processor.shared.is_retired = True
        for model in self._models:
            set_attn_processor(model, {key: _first_in_force(x) for key, x in get_processors(model).items()})
        self._installed = []


@contextmanager
def handled_by(target: Any, handler_of: Callable[[str], Handler]) -> Iterator[None]:
    swap = Swap(target, make_processors(target, handler_of))
    try:
        yield
    finally:
        swap.undo()


def _first_in_force(processor: Any) -> Any:
    while isinstance(processor, SinkSparseProcessor) and processor.shared.is_retired:
        processor = processor.replaced
    return processor
