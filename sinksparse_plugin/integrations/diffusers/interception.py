"""Taking the attention call out of a processor that is otherwise left to run as it is.

A `TorchFunctionMode` sees the processor's calls of `scaled_dot_product_attention`. diffusers' dispatcher makes one only
on its native back end, so the processor runs as a twin that has that back end. A call that is not taken over goes back
to the dispatcher, with the back end that the user chose.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from sinksparse_plugin.attention.break_even import is_self_attention
from sinksparse_plugin.attention.projections import Projections
from sparseattn_core.precision import product_dtype

_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"
# From finished projections and their mask to the output (batch, queries, heads, head dim), or to None for stock's.
TakeOver = Callable[[Projections, Tensor | None], Tensor | None]


def sharing_state(cls: type, processor: Any) -> Any:
    """An instance of a subclass that has the very attributes of `processor`, now and after any change to either."""
    twin: Any = object.__new__(cls)
    twin.__dict__ = vars(processor)
    return twin


@functools.cache
def _native_class(cls: type) -> type:
    members = {"_attention_backend": property(lambda self: AttentionBackendName.NATIVE)}
    return type(cls.__name__, (cls,), members)


def native_twin(processor: Any) -> Any:
    return (
        sharing_state(_native_class(processor.__class__), processor)
        if hasattr(processor, "_attention_backend")
        else processor
    )


def is_attention_hooked() -> bool:
    """Whether another mode may want to change the attention call, as perturbed-attention guidance does."""
    return any(not isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


class Interception(TorchFunctionMode):
    """Offers self-attention and joint attention to `take_over`. What can't be honoured is told to `note_dense`."""

    def __init__(self, processor: Any, take_over: TakeOver, note_dense: Callable[[str], None]) -> None:
        super().__init__()
        self._processor, self._take_over, self._note_dense = processor, take_over, note_dense
        self.saw_attention = False

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.unflatten:  # The compiler can't trace the method from within a mode.
            return torch.unflatten(*args, **kwargs)
        if func is not torch._C._nn.scaled_dot_product_attention:  # Users replace the name in `functional`.
            return func(*args, **kwargs)
        self.saw_attention = True
        out = self._offer(**dict(zip(_PARAMETERS, args, strict=False)), **kwargs)
        if out is not None:
            return out.transpose(1, 2)
        if args or kwargs["query"].ndim != 4 or not hasattr(self._processor, "_attention_backend"):
            return func(*args, **kwargs)  # The dispatcher names all its arguments, so this is not from it.
        inputs = {name: kwargs[name].transpose(1, 2) for name in _PARAMETERS[:3]}
        return dispatch_attention_fn(**kwargs | inputs, backend=self._processor._attention_backend).transpose(1, 2)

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
        if query.ndim != 4 or key.ndim != 4 or not is_self_attention(query.shape[2], key.shape[2]):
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
