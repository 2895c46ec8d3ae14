"""A layer's block-sparse attention, with its norms, RoPE and token order fused into one pass before it."""

import math

import torch
from torch import Tensor

from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.attention.report import Stats
from sinksparse_plugin.kernels.keys import Keys
from sinksparse_plugin.selection import reference
from sinksparse_plugin.selection.steps import steps_for
from sparseattn_core.backends import Backend
from sparseattn_core.block_sparse.attention import attend
from sparseattn_core.block_sparse.attention import hybrid_attention as hybrid_attention
from sparseattn_core.block_sparse.block_mask import BlockMask
from sparseattn_core.block_sparse.pattern import Pattern


def prepare_projections(
    given: Projections,
    backend: Backend,
    order: Tensor | None = None,
    exact_tokens: int = 0,
    group_size: int | None = None,
    pools_queries: bool = False,
) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor, ...] | None, Tensor | None]:
    """q, k and v as they enter the softmax, their pooled groups if those can be made on the way, and the mean queries.

    With `pools_queries` and a `group_size`, the pooled groups and the mean queries are always there.
    """
    masked = given.v.shape[1] - exact_tokens
    if backend == "triton" and (given.cos is not None or order is not None or group_size):
        from sinksparse_plugin.kernels.projections import POOLED_SIZES, prepare

        return prepare(*given, order, masked, group_size if group_size in POOLED_SIZES else None, pools_queries)
    q, k, v = given.prepared(order)
    if not (pools_queries and group_size):
        return q, k, v, None, None
    in_place = torch.arange(masked, device=v.device).expand(len(v) * v.shape[1], -1)
    groups = [reference.gather_groups(x.flatten(0, 1), in_place, masked, group_size, copies=False) for x in (q, k, v)]
    mean_q, pooled_k, pooled_v = (x[1][0].unflatten(0, v.shape[:2]) for x in groups)
    return q, k, v, (pooled_k, pooled_v, groups[1][3].expand(len(v), -1)), mean_q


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
    q, k, v, pooled, mean_q = prepare_projections(given, backend, order, exact_tokens, group_size, corrects)
    if pooled and mean_q is not None:
        steps, scale = steps_for(backend), q.shape[3] ** -0.5 * math.log2(math.e)
        exact_mask = None if key_mask is None else key_mask.contiguous()
        keys = Keys(k, v, pooled[0], pooled[1], pooled[2], pattern.block_size, exact_tokens, exact_mask)
        with torch.cuda.device_of(q), torch.autocast(q.device.type, enabled=False):
            masses = steps.block_masses(mean_q, keys, scale) if backend == "triton" else None
            corrections = steps.corrections(mean_q, keys, mask.bits.contiguous(), masses, scale)
    out = attend(q, k, v, mask, pattern, exact_tokens, key_mask, backend, order, pooled, corrections=corrections)
    if stats:
        stats.sample_error(q, k, v, exact_tokens, key_mask, out, order)
    return out
