"""Hooks that tell the processors which transformer call they are in."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from sinksparse_plugin.adapters.base import Adapter, Call
from sinksparse_plugin.parallel import ulysses_group

_OUTSIDE = "the layer was called from outside the transformer's forward"


class CallTracker:
    """`call` is the call under way, or the reason why attention must run dense.

    Compiled blocks read only `is_dense`, so that no change of grid, phase or reason compiles them again.
    """

    def __init__(self, adapter: Adapter, reason_for_dense: Callable[[Call], str | None]) -> None:
        self.adapter, self._reason_for_dense = adapter, reason_for_dense
        self._set(_OUTSIDE)
        self.group: Any = None  # The processes that share the call.
        self._handles: list[RemovableHandle] = []

    def _set(self, call: Call | str) -> None:
        self.call, self.is_dense = call, isinstance(call, str)

    def attach(self, model: Any) -> None:
        if not self._handles:
            self._handles = [
                model.register_forward_pre_hook(self._enter, with_kwargs=True),
                model.register_forward_hook(self._leave, always_call=True),
            ]

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._set(_OUTSIDE)

    @torch.compiler.disable
    def _enter(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.group = ulysses_group(model)
        bound = inspect.signature(type(model).forward).bind(model, *args, **kwargs)
        bound.apply_defaults()
        call = self.adapter.read_call(model, bound.arguments)
        self._set(call if isinstance(call, str) else self._reason_for_dense(call) or call)

    @torch.compiler.disable
    def _leave(self, model: Any, args: tuple[Any, ...], output: Any) -> None:
        # Gradient checkpointing runs the blocks again in the backward pass, and they must do the same then.
        if not (torch.is_grad_enabled() and model.gradient_checkpointing):
            self._set(_OUTSIDE)
