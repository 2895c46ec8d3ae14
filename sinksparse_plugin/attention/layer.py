"""A layer's block-sparse attention, with its norms, RoPE and token order fused into one pass before it."""

import math

import torch
from torch import Tensor

from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.attention.report import Stats
from sinksparse_plugin.kernels.blocks import Blocks
from sinksparse_plugin.selection import reference
from sinksparse_plugin.selection.steps import steps_for
from sparseattn_core.backends import Backend
from sparseattn_core.block_sparse.attention import as_multiplied, attend_operands
from sparseattn_core.block_sparse.attention import hybrid_attention as hybrid_attention
from sparseattn_core.block_sparse.block_mask import BlockMask
from sparseattn_core.block_sparse.kernels.operands import Groups, Operands
from sparseattn_core.block_sparse.pattern import Pattern


def prepare_projections(
    given: Projections,
    backend: Backend,
    order: Tensor | None = None,
    exact_tokens: int = 0,
    group_size: int | None = None,
    pools_queries: bool = False,
) -> tuple[Operands, Groups | None]:
    """q, k and v as they enter the softmax, and their groups if those can be made on the way.

    With `pools_queries` and a `group_size`, the groups are always there, and have the mean queries.
    """
    masked = given.v.shape[1] - exact_tokens
    if backend == "triton" and (given.cos is not None or order is not None or group_size):
        from sinksparse_plugin.kernels.projections import POOLED_SIZES, prepare

        return prepare(*given, order, masked, group_size if group_size in POOLED_SIZES else None, pools_queries)
    tokens = Operands(*given.prepared(order))
    if not (pools_queries and group_size):
        return tokens, None
    heads = tokens.v.shape[:2]
    in_place = torch.arange(masked, device=tokens.v.device).expand(heads.numel(), -1)
    q, k, v = (x.flatten(0, 1) for x in tokens[:3])
    means, log2_counts = reference.gather_tokens(q, k, v, in_place, in_place, masked, group_size, False, False)[1]
    return tokens, Groups(Operands(*(x[0].unflatten(0, heads) for x in means[:3])), log2_counts.expand(heads[0], -1))


def attend_projections(
    given: Projections,
    order: Tensor | None,
    mask: BlockMask,
    pattern: Pattern,
    exact_tokens: int,
    key_mask: Tensor | None,
    backend: Backend,
    corrects: bool = False,
    stats: Stats | None = None,
) -> Tensor:
    """Attention on the tokens in `order`: (batch, tokens, heads, head dim), in the model's order again.

    `key_mask` covers only the exact tokens, which spares the kernel's main loop the masking. `corrects` adds the
    correction by mean queries, for a mask that the batch shares.
    """
    group_size, corrections = None if pattern.compensation == "none" else pattern.group_size, None
    key_mask = None if key_mask is None else key_mask.contiguous()
    with torch.cuda.device_of(given.v):
        tokens, groups = prepare_projections(given, backend, order, exact_tokens, group_size, corrects)
        check = stats.start_check(*tokens[:3], exact_tokens, key_mask, order) if stats else None
        overwrites = given.is_disposable and backend == "triton" and tokens.v.data_ptr() != given.v.data_ptr()
        tokens, groups = as_multiplied(tokens, groups, pattern, exact_tokens, key_mask, backend, overwrites)
        if groups and corrects:
            steps, scale = steps_for(backend), tokens.q.shape[3] ** -0.5 * math.log2(math.e)
            blocks = Blocks(tokens, groups, pattern.block_size, exact_tokens, key_mask)
            with torch.autocast(tokens.q.device.type, enabled=False):
                masses = steps.block_masses(blocks, scale) if backend == "triton" else None
                corrections = steps.corrections(blocks, mask.bits.contiguous(), masses, scale)
            del masses
        room = given.v if overwrites else None
        out = attend_operands(
            tokens, groups, mask, pattern, exact_tokens, key_mask, backend, order, corrections, out=room
        )
    if stats:
        stats.finish_check(check, out)
    return out
