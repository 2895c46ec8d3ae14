"""Sparse attention that needs no calibration."""

import functools
import math
from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from sinksparse_plugin.kernels.blocks import Blocks
from sinksparse_plugin.selection.regrouping import regroup
from sinksparse_plugin.selection.steps import steps_for
from sparseattn_core.backends import Backend, choose_backend
from sparseattn_core.block_sparse.attention import attend_operands
from sparseattn_core.block_sparse.auto_precision import with_precision_chosen
from sparseattn_core.block_sparse.block_mask import BlockMask
from sparseattn_core.block_sparse.blocks import count_blocks, needs_gradients, unsupported_block_reason
from sparseattn_core.block_sparse.kernels.constants import GROUPS_IN_BLOCK
from sparseattn_core.block_sparse.pattern import Pattern, Precision
from sparseattn_core.errors import InputError
from sparseattn_core.jit import rehearse
from sparseattn_core.precision import product_dtype
from sparseattn_core.schema import require_share

DEFAULT_DENSITY, BLOCK_SIZE, FEWEST_BLOCKS = 0.15, 128, 4
# From this process's block scores (heads, rows, blocks) to those of all the heads, and the place of its own among them.
GatherHeads = Callable[[Tensor], tuple[Tensor, slice]]


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    density: float = DEFAULT_DENSITY,
    *,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    block_size: int = BLOCK_SIZE,
    precision: Precision = "auto",
    int8_qk: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """In place of `scaled_dot_product_attention` with no causal mask. It keeps no state.

    Args:
        q: (batch, heads, queries, head dim).
        k, v: (batch, KV heads, keys, head dim). The KV heads must divide the heads.
        density: The share of (query block, key block) pairs that are exact. At 1, or with fewer than four blocks of
            queries or of keys, the attention is dense.
        scale: Of the logits. By default it is 1/√(head dim).
        key_mask: bool (batch, keys). False marks padding.
        block_size: A power of two. The kernels take 64 and 128.
        precision: Of the two products. "auto" takes 8 bits on a card where they are faster, up to a density of 0.3.
        int8_qk: Multiply queries and keys in 8 bits on any card.
    """
    q, k, v = (x.to(product_dtype(x.device, x.dtype)) for x in (q, k, v))
    is_opaque = torch.compiler.is_compiling() and not needs_gradients(q, k, v)
    arguments = q, k, v, density, scale, key_mask, block_size, precision, int8_qk, backend
    return (_operator if is_opaque else _sparse_attention)(*arguments).transpose(1, 2)


def _sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    density: float,
    scale: float | None,
    key_mask: Tensor | None,
    block_size: int,
    precision: str,
    int8_qk: bool,
    backend: str,
) -> Tensor:
    _check_inputs(q, k, v, key_mask)
    require_share("density", density)
    pattern = selection_pattern(block_size, precision, int8_qk)
    chosen, _ = choose_backend(cast(Backend, backend), q, k, v, unsupported_reason=unsupported_block_reason(block_size))
    key_mask = None if key_mask is None else key_mask.to(q.device)
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if density == 1 or count_blocks(min(q.shape[2], k.shape[2]), block_size) < FEWEST_BLOCKS:
        mask = None if key_mask is None else key_mask[:, None, None]
        if mask is not None:  # Padding may hold anything, even NaN.
            k, v = k.where(mask.mT, 0), v.where(mask.mT, 0)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2).contiguous()
    pattern = with_precision_chosen(pattern, q, chosen, density)
    return attend_selected(q, k, v, density, pattern, 0, key_mask, chosen, scale).contiguous()


_operator = torch.library.custom_op(
    "sinksparse::sparse_attention", _sparse_attention, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_operator.register_fake(lambda q, *others: q.new_empty(q.transpose(1, 2).shape))


def _check_inputs(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim != 4 or x.numel() == 0 or not x.is_floating_point():
            raise InputError(
                f"{name} must be floating point, (batch, heads, tokens, head dim), not {x.dtype} {list(x.shape)}."
            )
        if (x.dtype, x.device) != (q.dtype, q.device):
            raise InputError(f"{name} is {x.dtype} on {x.device}, and q is {q.dtype} on {q.device}.")
    if k.shape != v.shape or (len(k), k.shape[3]) != (len(q), q.shape[3]) or q.shape[1] % k.shape[1]:
        raise InputError(
            f"k and v must have one shape, with q's batch and head dim, and heads that divide q's. q, k and v are "
            f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )
    if key_mask is not None and (key_mask.dtype != torch.bool or key_mask.shape != (len(k), k.shape[2])):
        raise InputError(f"key_mask must be bool {[len(k), k.shape[2]]}, not {key_mask.dtype} {list(key_mask.shape)}.")


def can_select_with(block_size: int) -> bool:
    return isinstance(block_size, int) and GROUPS_IN_BLOCK <= block_size <= 2**16 and block_size.bit_count() == 1


@functools.lru_cache(typed=True)
def selection_pattern(block_size: int, precision: str = "auto", int8_qk: bool = False) -> Pattern:
    if not can_select_with(block_size):
        raise InputError(f"block_size must be a power of two from {GROUPS_IN_BLOCK} to 65,536, not {block_size!r}.")
    values = {"block_size": block_size, "group_size": block_size // GROUPS_IN_BLOCK, "compensation": "disjoint"}
    return Pattern.parse(values | {"precision": precision, "int8_qk": int8_qk}, "The options")


def attend_selected(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    density: float,
    pattern: Pattern,
    exact_tokens: int,
    key_mask: Tensor | None,
    backend: Backend,
    scale: float | None = None,
    gather_heads: GatherHeads | None = None,
    overwrites: bool = False,
) -> Tensor:
    """On checked inputs: (batch, queries, heads, head dim). With exact tokens, `key_mask` covers only those.

    Samples go one at a time, since a batched product may round differently, and the sorting would magnify that.
    With `overwrites` the kernels work in the memory of q, k and v, which are transposes of contiguous (batch, tokens,
    heads, head dim), and leave the result in that of v.
    """
    masks, scale = [None] * len(q) if key_mask is None else key_mask, q.shape[3] ** -0.5 if scale is None else scale
    if scale <= 0:  # The kernels take the largest product for the largest logit.
        q, scale = (-q, -scale) if scale else (0 * q, 1.0)
    options = density, pattern, exact_tokens, backend, scale
    kind = q.device, q.dtype, q.shape[3], pattern.block_size, pattern.rounds_keys, pattern.rounds_values
    with torch.cuda.device_of(q), torch.autocast(q.device.type, enabled=False):
        if backend == "triton" and q.is_cuda:
            rehearse(lambda: _attend_sample(q[0], k[0], v[0], masks[0], *options, None, overwrites), kind)
        outputs = [
            _attend_sample(q[n], k[n], v[n], mask, *options, gather_heads, overwrites) for n, mask in enumerate(masks)
        ]
    if overwrites:
        return v.transpose(1, 2)
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _attend_sample(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    density: float,
    pattern: Pattern,
    exact_tokens: int,
    backend: Backend,
    scale: float,
    gather_heads: GatherHeads | None,
    overwrites: bool,
) -> Tensor:
    if backend == "triton":
        from sparseattn_core.block_sparse.kernels.tiles import aligned

        q, k, v = map(aligned, (q, k, v))
    steps, block_size, log2_scale = steps_for(backend), pattern.block_size, scale * math.log2(math.e)
    num_queries, length = q.shape[1], k.shape[1]
    masked = max(num_queries, length) - exact_tokens  # The shorter side is filled up with absent tokens.

    valid_mask = num_keys = None
    if num_queries != length or (key_mask is not None and not exact_tokens):
        valid_mask = torch.stack([torch.arange(masked, device=q.device) < n for n in (num_queries, length)])
        if key_mask is not None:
            valid_mask[1, :length] = key_mask
        # The sort puts the padding last. With no valid key, the first position's zeros give outputs of zero.
        num_keys, key_mask = valid_mask[1].sum(dtype=torch.int32).clamp(min=1), None

    # 1. Regroup by content.
    with torch.no_grad():
        q_order, k_order, features, units = regroup(q[:, :masked], k[:, :masked], valid_mask, block_size, steps)
        spreads = steps.pool_groups(features, q_order, masked, pattern.group_size)[1] * units[:, None]
        del features
    if exact_tokens:
        q_order, k_order = _with_exact(q_order, exact_tokens, None), _with_exact(k_order, exact_tokens, key_mask)
    key_mask = None if key_mask is None else key_mask[None].contiguous()
    options = pattern.group_size, pattern.rounds_keys, pattern.rounds_values, overwrites
    tokens, groups, variances = steps.gather_tokens(q, k, v, q_order, k_order, masked, *options)
    blocks = Blocks(tokens, groups, block_size, exact_tokens, key_mask, num_keys)

    # 2. Score the blocks with each group's mean query, and keep the best.
    with torch.no_grad():
        masses, num_rows = (
            steps.block_masses(blocks, log2_scale),
            count_blocks(num_queries - exact_tokens, block_size),
        )
        scores, references = steps.score_blocks(masses, spreads, variances, blocks, num_rows)
        scores, local_heads = gather_heads(scores) if gather_heads else (scores, slice(None))
        mask = BlockMask(steps.keep_best(scores, density)[:, local_heads], references, num_keys)

    # 3. Attend, and correct by what that makes of the mean queries.
    corrections = steps.corrections(blocks, mask.bits, masses, log2_scale)
    del masses, scores  # The result can take their memory.
    out = v.transpose(0, 1)[None] if overwrites else None
    out = attend_operands(
        tokens, groups, mask, pattern, exact_tokens, key_mask, backend, q_order, corrections, scale, out
    )
    return out[:, :num_queries]


def _with_exact(order: Tensor, exact_tokens: int, exact_mask: Tensor | None) -> Tensor:
    """The exact tokens stay where they were."""
    exact = torch.arange(order.shape[1], order.shape[1] + exact_tokens, dtype=order.dtype, device=order.device)
    exact = exact if exact_mask is None else exact.where(exact_mask, -1)
    return torch.cat([order, exact.expand(len(order), -1)], dim=1)
