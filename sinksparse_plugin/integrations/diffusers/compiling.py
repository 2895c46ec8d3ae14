"""A layer's attention as a `torch.library` operator, so that a transformer block compiles whole.

Which layer, phase and mask a call has is looked up when it runs, from the layer's ticket, so one graph serves
every layer and phase. For the same reason a CUDA graph must not replay this operator.
"""

import torch
from torch import Tensor

from sinksparse_plugin.attention.projections import Projections
from sparseattn_core.tickets import holder_of


@torch.library.custom_op("sinksparse::attend_layer", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def attend_layer(
    ticket: Tensor,
    mask: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
) -> Tensor:
    return holder_of(ticket).attend_or_dense(Projections(q, k, v, cos, sin, q_weight, k_weight, eps), mask).contiguous()


@attend_layer.register_fake
def _(ticket: Tensor, mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *others: object) -> Tensor:
    return v.new_empty(q.shape)
