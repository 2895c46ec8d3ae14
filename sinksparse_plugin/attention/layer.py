"""A layer's block-sparse attention, with its norms, RoPE and token order fused into one pass before it."""

from torch import Tensor

from sinksparse_plugin.attention.projections import Projections
from sparseattn_core.backends import Backend
from sparseattn_core.block_sparse.attention import attend
from sparseattn_core.block_sparse.attention import hybrid_attention as hybrid_attention
from sparseattn_core.block_sparse.block_mask import BlockMask
from sparseattn_core.block_sparse.pattern import Pattern


def attend_projections(
    given: Projections,
    order: Tensor | None,
    mask: BlockMask,
    pattern: Pattern,
    exact_tokens: int,
    key_mask: Tensor | None,
    backend: Backend,
) -> Tensor:
    """Attention on the tokens in `order`: (batch, tokens, heads, head dim), in the model's order again.

    `key_mask` covers only the exact tokens, which spares the kernel's main loop the masking.
    """
    if backend == "triton":
        from sinksparse_plugin.kernels.projections import POOLED_SIZES, prepare

        is_pooled = pattern.compensation != "none" and pattern.group_size in POOLED_SIZES
        q, k, v, pooled = prepare(
            *given, order, given.v.shape[1] - exact_tokens, pattern.group_size if is_pooled else None
        )
    else:
        (q, k, v), pooled = given.prepared(order), None
    return attend(q, k, v, mask, pattern, exact_tokens, key_mask, backend, order, pooled)
