"""Taking the attention call out of a processor that is otherwise left to run as it is.

A `TorchFunctionMode` sees the processor's calls of `scaled_dot_product_attention`, which diffusers' dispatcher makes
too on its native back end. Its other back ends are made visible to modes in the way that PyTorch's own functions are.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, handle_torch_function
from torch.utils._device import DeviceContext

from sinksparse_plugin.attention.projections import Projections
from sparseattn_core.precision import product_dtype

_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"
_DISPATCHED = {*_PARAMETERS, "_parallel_config"}
# From finished projections and their mask to the output (batch, queries, heads, head dim), or to None for stock's.
TakeOver = Callable[[Projections, Tensor | None], Tensor | None]


def expose_backends() -> None:
    """Outside a mode they work as they did, so this need not be undone."""
    backends = _AttentionBackendRegistry._backends
    for name, backend in backends.items():
        if name != AttentionBackendName.NATIVE and not hasattr(backend, "is_exposed"):
            backends[name] = _exposed(backend)


def _exposed(backend: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backend)
    def call(*args: Any, **kwargs: Any) -> Any:
        if args or not any(isinstance(mode, Interception) for mode in _get_current_function_mode_stack()[-1:]):
            return backend(*args, **kwargs)
        if kwargs.get("_parallel_config") is not None and kwargs.keys() <= _DISPATCHED:
            # That one trades tokens for heads, and then calls PyTorch, where the mode sees the whole sequence.
            return _AttentionBackendRegistry._backends[AttentionBackendName.NATIVE](**kwargs)
        return handle_torch_function(_dispatched, (), backend, **kwargs)

    call.is_exposed = True  # type: ignore[attr-defined]
    return call


def _dispatched(backend: Callable[..., Any], **kwargs: Any) -> Any:
    """Stands for any back end of the dispatcher. Its tensors are (batch, tokens, heads, head dim)."""
    return backend(**kwargs)


def is_attention_hooked() -> bool:
    """Whether another mode may want to change the attention call, as perturbed-attention guidance does."""
    return any(not isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


class Interception(TorchFunctionMode):
    """Offers self-attention and joint attention to `take_over`. What can't be honoured is told to `note_dense`."""

    def __init__(self, take_over: TakeOver, note_dense: Callable[[str], None]) -> None:
        super().__init__()
        self._take_over, self._note_dense = take_over, note_dense
        self.saw_attention = False

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, out = kwargs or {}, None
        if func is Tensor.unflatten:  # The compiler can't trace the method from within a mode.
            return torch.unflatten(*args, **kwargs)
        if func is torch._C._nn.scaled_dot_product_attention:  # Users replace the name in `functional`.
            self.saw_attention = True
            out = self._offer(**dict(zip(_PARAMETERS, args, strict=False)), **kwargs)
            out = None if out is None else out.transpose(1, 2)
        elif func is _dispatched:
            self.saw_attention = True
            out = self._offer_dispatched(**kwargs)
        return func(*args, **kwargs) if out is None else out

    def _offer_dispatched(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        _parallel_config: Any = None,
        **others: Any,
    ) -> Tensor | None:
        if not others.keys() <= _DISPATCHED or not (attn_mask is None or isinstance(attn_mask, Tensor)):
            self._note_dense("the attention back end is given a window, a block mask or another option of its own")
            return None
        if attn_mask is not None and attn_mask.ndim == 2 and attn_mask.shape == (len(key), key.shape[1]):
            attn_mask = attn_mask[:, None, None]
        return self._offer(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attn_mask, **others)

    def _offer(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        if query.ndim != 4 or key.ndim != 4 or key.shape[2] < query.shape[2]:  # Fewer keys make it cross-attention.
            return None
        reason = None
        if is_causal:
            reason = "the attention is causal"
        elif dropout_p:
            reason = "the attention has dropout"
        elif key.shape != value.shape or key.shape[0] != query.shape[0]:
            reason = "the keys, the values and the queries differ in their batch or their head size"
        if reason:
            self._note_dense(reason)
            return None
        if scale is not None and abs(scale * math.sqrt(int(query.shape[3])) - 1) > 1e-6:
            query = query * (scale * math.sqrt(int(query.shape[3])))
        if key.shape[1] != query.shape[1]:
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        q, k, v = (x.to(product_dtype(x.device, x.dtype)).transpose(1, 2) for x in (query, key, value))
        return self._take_over(Projections(q, k, v), attn_mask)
