"""A layer's attention as `torch.library` operators, so that a transformer block compiles whole.

Which layer, phase and mask a call has is looked up when it runs, from a ticket. The compiler sees only a tensor, so one
graph serves every layer and phase. For the same reason a CUDA graph must not replay these operators.
"""

import itertools
import weakref
from typing import Protocol

import torch
from torch import Tensor

from sinksparse_plugin.ops.projections import Projections


class Holder(Protocol):
    def attend(self, projections: Projections, key_mask: Tensor | None) -> Tensor: ...

    def note_dense(self) -> None: ...


_HOLDERS: weakref.WeakValueDictionary[int, Holder] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
_TAGS = (torch.Tag.cudagraph_unsafe,)


def issue_ticket(holder: Holder) -> Tensor:
    _HOLDERS[number := next(_NUMBERS)] = holder
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


@torch.library.custom_op("sinksparse::attend_layer", mutates_args=(), tags=_TAGS)
def attend_layer(
    ticket: Tensor,
    key_mask: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
) -> Tensor:
    return _HOLDERS[int(ticket)].attend(Projections(q, k, v, cos, sin, q_weight, k_weight, eps), key_mask).contiguous()


@attend_layer.register_fake
def _(ticket: Tensor, key_mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *others: object) -> Tensor:
    return v.new_empty(v.shape)


@torch.library.custom_op("sinksparse::note_dense", mutates_args=(), tags=_TAGS)
def note_dense(ticket: Tensor, like: Tensor) -> Tensor:
    """Gives 1, for the layer's output to be multiplied by: the compiler drops a call whose result isn't used."""
    _HOLDERS[int(ticket)].note_dense()
    return like.new_ones(())


note_dense.register_fake(lambda ticket, like: like.new_empty(()))
