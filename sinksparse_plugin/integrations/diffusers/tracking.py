"""Hooks that tell the processors which transformer call they are in."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.integrations.diffusers.adapters.base import Adapter
from sinksparse_plugin.integrations.diffusers.parallel import ulysses_group
from sparseattn_core.patching import wrap_method

_OUTSIDE = "the layer was called from outside the transformer's forward"


class _Current(threading.local):
    """A thread's call under way, or the reason why attention must run dense.

    Compiled blocks read only `is_dense`, so that no change of grid, phase or reason compiles them again.
    """

    def __init__(self) -> None:
        self.set(_OUTSIDE, None)
        self.unwrap: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Current, ()

    def set(self, call: Call | str, group: Any) -> None:
        """`group` is the processes that share the call, if any do."""
        self.call, self.is_dense, self.group = call, isinstance(call, str), group


class CallTracker:
    def __init__(self, adapter: Adapter, reason_for_dense: Callable[[Call], str | None]) -> None:
        self.adapter, self._reason_for_dense = adapter, reason_for_dense
        self.current = _Current()
        self._handles: list[RemovableHandle] = []

    @property
    def is_attached(self) -> bool:
        return bool(self._handles)

    def attach(self, model: Any) -> None:
        if not self._handles:
            self._handles = [
                model.register_forward_pre_hook(self._enter, with_kwargs=True),
                model.register_forward_hook(self._leave, always_call=True),
            ]

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._leave()

    @torch.compiler.disable
    def _enter(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        group, bound = ulysses_group(model), inspect.signature(type(model).forward).bind(model, *args, **kwargs)
        bound.apply_defaults()
        call = self.adapter.read_call(model, bound.arguments)
        self.current.set(call if isinstance(call, str) else self._reason_for_dense(call) or call, group)
        if model.gradient_checkpointing and not self.current.unwrap:
            self.current.unwrap = wrap_method(model, "_gradient_checkpointing_func", self._checkpoint)

    @torch.compiler.disable
    def _leave(self, *finished: Any) -> None:
        self.current.set(_OUTSIDE, None)
        if self.current.unwrap:
            self.current.unwrap()
            self.current.unwrap = None

    @torch.compiler.disable(recursive=False)
    def _checkpoint(self, checkpoint: Callable[..., Any], block: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The backward pass runs the block again, perhaps after other calls or in another thread."""
        original = self.current.call, self.current.group

        def in_original_call(*args: Any, **kwargs: Any) -> Any:
            before = self.current.call, self.current.group
            self.current.set(*original)
            try:
                return block(*args, **kwargs)
            finally:
                self.current.set(*before)

        return checkpoint(in_original_call, *args, **kwargs)
