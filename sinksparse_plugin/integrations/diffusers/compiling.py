"""A layer's attention as a `torch.library` operator, so that a transformer block compiles whole.

Which layer, phase and mask a call has is looked up when it runs, from the layer's ticket, so one graph serves
every layer and phase. For the same reason a CUDA graph must not replay this operator.
"""

import torch
from torch import Tensor

from sinksparse_plugin.attention.projections import Projections
from sparseattn_core.tickets import holder_of


@torch.library.custom_op("sinksparse::attend_layer", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _attend(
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


@_attend.register_fake
def _(ticket: Tensor, mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *others: object) -> Tensor:
    return v.new_empty(q.shape)


@torch.library.custom_op(
    "sinksparse::attend_layer_in_place", mutates_args=("q", "k", "v"), tags=(torch.Tag.cudagraph_unsafe,)
)
def _attend_in_place(
    ticket: Tensor,
    mask: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
) -> None:
    """The result replaces `v`."""
    is_disposable = all(x.is_contiguous() for x in (q, k, v))
    out = holder_of(ticket).attend_or_dense(
        Projections(q, k, v, cos, sin, q_weight, k_weight, eps, is_disposable), mask
    )
    if out.data_ptr() != v.data_ptr():
        v.copy_(out)


def attend_layer(ticket: Tensor, mask: Tensor | None, projections: Projections) -> Tensor:
    """A compiled block holds q, k and v until the operator returns, so the operator works in their memory if it can."""
    q, k, v = projections[:3]
    if projections.cos is None or not all(x.is_contiguous() and x.dtype == v.dtype for x in (q, k, v)):
        return _attend(ticket, mask, *projections[:-1])
    q, k, v = q.clone(), k.clone(), v.clone()  # The compiler drops these copies, unless a hook keeps the originals.
    _attend_in_place(ticket, mask, q, k, v, *projections[3:-1])
    return v
