"""Hooks that tell the processors which transformer call they are in."""

import functools
import inspect
import math
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from sinksparse_plugin.attention.break_even import LEAST_TOKENS, SLOWER
from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.attention.handlers import Handler
from sinksparse_plugin.integrations.diffusers.adapters.base import Adapter
from sinksparse_plugin.integrations.diffusers.parallel import ulysses_group
from sparseattn_core.patching import wrap_method

_OUTSIDE = "the layer was called from outside the transformer's forward"
_LONGEST_SIDE_INPUT = 4096  # A longer input is more likely to have a value for each of the latents' tokens.


@functools.cache
def _parameters(method: Callable[..., Any]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The names of a method's positional parameters, and their defaults."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    named = [x for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return tuple(x.name for x in named), {x.name: x.default for x in named if x.default is not x.empty}


def _side_lengths(args: tuple[Any, ...], kwargs: dict[str, Any]) -> frozenset[int]:
    """The lengths of the short inputs beside the latents, which are `hidden_states` or else the first sequence."""
    inputs = kwargs.get("hidden_states"), *args, *kwargs.values()
    shapes = [x.shape for x in inputs if isinstance(x, torch.Tensor) and x.ndim > 2]
    # A square mask, and positions with their few axes, may span all the tokens.
    lengths = {shape[1] for shape in shapes if shape[-1] != shape[1] and shape[-1] > 4}
    return frozenset(length for length in lengths if shapes[0][1] != length <= _LONGEST_SIDE_INPUT)


class _Current(threading.local):
    """A thread's call under way, or the reason why attention must run dense.

    Compiled blocks read only `is_dense` and `num_processes`, so that a new grid, phase or reason compiles nothing.
    """

    def __init__(self) -> None:
        self.set(_OUTSIDE, None)
        self.small_calls = 0  # Of layers. They are counted when the call ends.
        self.unwrap: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Current, ()

    def set(self, call: Call | str, group: Any) -> None:
        """`group` is the processes that share the call, if any do."""
        self.call, self.is_dense, self.group = call, isinstance(call, str), group
        self.num_processes = 1 if group is None else group.size()
        self.is_small = False  # Whether the grid is too small for any layer to gain.


@dataclass
class DenseNote:
    """Left by a compiled layer that ran dense. Setting a field costs a graph nothing, where calling out would."""

    reason: str | None = None  # It is empty if the whole call was dense.


class CallTracker:
    def __init__(self, adapter: Adapter | None, handler: Handler) -> None:
        self.adapter, self._handler = adapter, handler
        self.notes: list[DenseNote] = []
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
        group, call = ulysses_group(model), self._read_call(model, args, kwargs)
        reason = self._handler.reason_for_dense(call)
        if self.adapter and group is not None and not call.grid:  # Only the grid tells how many tokens there are.
            reason = reason or call.gridless_reason
        self.current.set(reason or call, group)
        if not reason and call.grid and (rule := self._handler.size_rule) and not rule.has_density:
            self.current.is_small = math.prod(call.grid) < LEAST_TOKENS
        if getattr(model, "gradient_checkpointing", False) and not self.current.unwrap:
            self.current.unwrap = wrap_method(model, "_gradient_checkpointing_func", self._checkpoint)

    def _read_call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """`forward` may have been overridden. Positional arguments that it doesn't name take the stock one's names."""
        if self.adapter is None:
            return Call(None, None, f"{type(model).__name__} has no adapter", _side_lengths(args, kwargs))
        stock_names, defaults = _parameters(self.adapter.model_class.forward)  # type: ignore[attr-defined]
        names = _parameters(forward.__func__)[0] if inspect.ismethod(forward := model.forward) else ()
        arguments = defaults | dict(zip((*names, *stock_names[len(names) :]), args, strict=False)) | kwargs
        try:
            grid = self.adapter.read_grid(model, arguments)
            noise_level = self.adapter.read_noise_level(arguments) if self._handler.needs_noise_level else None
        except KeyError as name:
            return Call(gridless_reason=f"the transformer's forward was given no {name}")
        return Call(None, noise_level, grid) if isinstance(grid, str) else Call(grid, noise_level)

    def count_dense(self, reason: str) -> None:
        """With no reason of the layer's own, it is that of the whole call."""
        if not self.is_attached:  # diffusers' own setter tells a processor nothing.
            reason = "the processors were removed, and set again on the transformer alone"
            warnings.warn(
                f"Sink-Sparse runs dense: {reason}. Set them on the pipeline, or load them anew.", stacklevel=1
            )
        self._handler.note_dense(reason or (call if isinstance(call := self.current.call, str) else _OUTSIDE))

    @torch.compiler.disable
    def _leave(self, *finished: Any) -> None:
        for note in self.notes:
            if (reason := note.reason) is not None:
                note.reason = None
                self.count_dense(reason)
        for _ in range(self.current.small_calls):
            self._handler.note_dense(SLOWER)
        self.current.small_calls = 0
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
