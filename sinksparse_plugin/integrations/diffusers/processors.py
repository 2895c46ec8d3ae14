"""The attention processors that stand in for a model's own, and the swapping of the two."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from diffusers.hooks._helpers import AttentionProcessorRegistry

from sinksparse_plugin.attention.handlers import Handler
from sinksparse_plugin.integrations.diffusers.adapters import find_adapter
from sinksparse_plugin.integrations.diffusers.interception import expose_backends
from sinksparse_plugin.integrations.diffusers.parallel import ulysses_group
from sinksparse_plugin.integrations.diffusers.processor_access import (
    attention_modules,
    denoisers,
    get_processors,
    layer_of,
    set_attn_processor,
)
from sinksparse_plugin.integrations.diffusers.sparse_layer import Shared, SparseLayer
from sparseattn_core.errors import UnsupportedError


class SinkSparseProcessor:
    """The base of our processors, which hand their calls to a `SparseLayer`.

    Each is also of the class of the processor that it replaces, and has the same attributes and signature. diffusers
    goes by all three: to set a back end or an IP-Adapter's scale, to move weights, and to choose the keywords to pass.
    """

    __slots__ = ()

    def __reduce_ex__(self, protocol: object) -> tuple[Callable[..., Any], tuple[SparseLayer]]:
        return _processor_for, (layer_of(self),)


class _Function:
    """Holds a processor that is a plain function, or has no attributes to share."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@functools.cache
def _processor_class(stock_class: type) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._sparse_layer(*args, **kwargs)

    call.__signature__ = inspect.signature(stock_class.__call__)  # type: ignore[attr-defined]

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return stock_class(*args, **kwargs)  # diffusers makes fresh processors with `processor.__class__()`.

    members = {"__slots__": ("_sparse_layer",), "__call__": call, "__new__": new}
    return type(f"SinkSparse{stock_class.__name__}", (SinkSparseProcessor, stock_class), members)


def _processor_for(layer: SparseLayer) -> Any:
    cls = _processor_class(stock_class := type(layer.stock))  # type: ignore[arg-type]
    expose_backends()
    with suppress(ValueError):  # Guiders that skip a layer look its processor's class up here.
        AttentionProcessorRegistry.register(cls, AttentionProcessorRegistry.get(stock_class))
    processor: Any = object.__new__(cls)
    processor.__dict__ = vars(layer.stock)  # The very dict, so that a change to either shows in both.
    processor._sparse_layer = layer
    return processor


def _stock_of(processor: Any) -> Any:
    if layer := layer_of(processor):
        return layer.stock
    return (
        processor
        if hasattr(processor, "__dict__") and inspect.isfunction(type(processor).__call__)
        else _Function(processor)
    )


def require_denoisers(target: Any) -> dict[str, Any]:
    if models := denoisers(target):
        return models
    raise UnsupportedError(f"{type(target).__name__} is not supported: it has no transformer.")


def attention_layers(model: Any) -> list[list[Any]]:
    """The attention modules that may turn sparse, for each layer. With no adapter, a layer is a block that has any."""
    if adapter := find_adapter(model):
        return [[attn] for attn in adapter.layers(model)]
    by_block: dict[str, list[Any]] = {}
    for key, (attn, _) in attention_modules(model).items():
        by_block.setdefault(".".join(key.split(".")[:-2]), []).append(attn)
    if not by_block:
        raise UnsupportedError(
            f"{type(model).__name__} is not supported: it has no attention processors. Give a diffusers transformer, "
            "or a pipeline that has one."
        )
    return list(by_block.values())


def make_processors(target: Any, handler_of: Callable[[str], Handler]) -> dict[str, Any]:
    """A full dict for `set_attn_processor`: ours in the layers that may turn sparse, and the present ones elsewhere.

    The hooks are attached now, because diffusers' own `set_attn_processor` tells a processor nothing.
    """
    ours, models = {}, require_denoisers(target)
    for model in models.values():
        ulysses_group(model)
    handlers = list(map(handler_of, models))  # Whatever is refused is refused before the first hook.
    for handler, model in zip(handlers, models.values(), strict=True):
        shared = Shared(find_adapter(model), handler)
        shared.tracker.attach(model)
        for number, modules in enumerate(attention_layers(model)):
            for attn in modules:
                if attn.processor is not None:
                    ours[attn] = _processor_for(SparseLayer(shared, number, attn.processor, _stock_of(attn.processor)))
    return {key: ours.get(attn, attn.processor) for key, (attn, _) in attention_modules(target).items()}


class Swap:
    """Processors that are installed until `undo`. Swaps may nest, and be undone in any order."""

    def __init__(self, target: Any, processors: dict[str, Any]) -> None:
        self._models = weakref.WeakSet(denoisers(target).values())  # The pipeline may drop or replace them meanwhile.
        self._installed = list(filter(None, map(layer_of, processors.values())))
        set_attn_processor(target, processors)

    def undo(self) -> None:
        if not self._installed:
            return
        for layer in self._installed:
            layer.shared.is_retired = True
        for model in self._models:
            set_attn_processor(model, {key: _first_in_force(x) for key, x in get_processors(model).items()})
        for layer in self._installed:  # Also those whose processors the user has taken out.
            layer.shared.tracker.detach()
        self._installed = []


@contextmanager
def handled_by(target: Any, handler_of: Callable[[str], Handler]) -> Iterator[None]:
    swap = Swap(target, make_processors(target, handler_of))
    try:
        yield
    finally:
        swap.undo()


def _first_in_force(processor: Any) -> Any:
    while (layer := layer_of(processor)) and layer.shared.is_retired:
        processor = layer.replaced
    return processor
