"""A layer's attention as `torch.library` operators, so that a transformer block compiles whole.

Which layer, phase and mask a call has is looked up when it runs, from the processor's ticket, so one graph serves
every layer and phase. For the same reason a CUDA graph must not replay these operators.
"""

import torch
from torch import Tensor

from sinksparse_plugin.attention.projections import Projections
from sparseattn_core.tickets import holder_of

_TAGS = (torch.Tag.cudagraph_unsafe,)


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
    return holder_of(ticket).attend(Projections(q, k, v, cos, sin, q_weight, k_weight, eps), key_mask).contiguous()


@attend_layer.register_fake
def _(ticket: Tensor, key_mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *others: object) -> Tensor:
    return v.new_empty(v.shape)


@torch.library.custom_op("sinksparse::note_dense", mutates_args=(), tags=_TAGS)
def note_dense(ticket: Tensor, like: Tensor) -> Tensor:
    """Gives 1, for the layer's output to be multiplied by: the compiler drops a call whose result isn't used."""
    holder_of(ticket).note_dense()
    return like.new_ones(())


note_dense.register_fake(lambda ticket, like: like.new_empty(()))
