"""A layer's block-sparse attention, with its norms, RoPE and token order fused into one pass before it."""

from torch import Tensor

from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.attention.report import Stats
from sparseattn_core.backends import Backend
from sparseattn_core.block_sparse.attention import attend
from sparseattn_core.block_sparse.attention import hybrid_attention as hybrid_attention
from sparseattn_core.block_sparse.block_mask import BlockMask
from sparseattn_core.block_sparse.pattern import Pattern


def prepare_projections(
    given: Projections, order: Tensor | None, exact_tokens: int, group_size: int | None, backend: Backend
) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor, ...] | None]:
    """q, k and v as they enter the softmax, and their pooled groups if the kernel can make those on its way."""
    if backend != "triton":
        return *given.prepared(order), None
    from sinksparse_plugin.kernels.projections import POOLED_SIZES, prepare

    return prepare(*given, order, given.v.shape[1] - exact_tokens, group_size if group_size in POOLED_SIZES else None)


def attend_projections(
    given: Projections,
    order: Tensor | None,
    mask: BlockMask,
    pattern: Pattern,
    exact_tokens: int,
    key_mask: Tensor | None,
    backend: Backend,
    stats: Stats | None = None,
) -> Tensor:
    """Attention on the tokens in `order`: (batch, tokens, heads, head dim), in the model's order again.

    `key_mask` covers only the exact tokens, which spares the kernel's main loop the masking.
    """
    group_size = None if pattern.compensation == "none" else pattern.group_size
    q, k, v, pooled = prepare_projections(given, order, exact_tokens, group_size, backend)
    out = attend(q, k, v, mask, pattern, exact_tokens, key_mask, backend, order, pooled)
    if stats:
        stats.sample_error(q, k, v, key_mask, out, order)
    return out
