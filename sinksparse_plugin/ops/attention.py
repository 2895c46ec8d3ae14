"""Hybrid attention: the kept blocks exactly, and pooled groups for the rest."""

import torch
from torch import Tensor

from sinksparse_plugin.ops.attention_torch import hybrid_attention_torch
from sinksparse_plugin.ops.bits import pack_bits, unpack_bits
from sinksparse_plugin.ops.blocks import block_obstacle, check_inputs, count_blocks
from sinksparse_plugin.ops.pattern import Compensation, Pattern
from sparseattn_core.backends import Backend, choose_backend
from sparseattn_core.errors import InputError


def hybrid_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    block_size: int = 64,
    group_size: int = 16,
    compensation: Compensation = "disjoint",
    *,
    exact_tokens: int = 0,
    key_mask: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """One softmax over the logits of the kept blocks, and those of mean-pooled groups plus the log of their size.

    Args:
        q, k, v: (batch, heads, tokens, head size), of any length.
        mask: bool, broadcastable to (batch, heads, blocks, blocks). True keeps a (query block, key block) pair.
        compensation: "paper" pools every key, "disjoint" only those of blocks left out, "none" none.
        exact_tokens: The last so many tokens, such as a caption, lie outside the mask. They attend to every key,
            every query attends to them, and they are never pooled.
        key_mask: bool (batch, tokens). False marks padding, which is neither attended to nor pooled.
    """
    check_inputs({"q": q, "k": k, "v": v}, block_size, exact_tokens, key_mask)
    values = {"block_size": block_size, "group_size": group_size, "compensation": compensation}
    pattern = Pattern.parse(values, "hybrid_attention")
    blocks = count_blocks(q.shape[2] - exact_tokens, block_size)
    leading = (1,) * (4 - mask.ndim) + mask.shape[:-2]
    broadcasts = len(leading) == 2 and all(n in (1, full) for n, full in zip(leading, q.shape[:2], strict=True))
    if mask.dtype != torch.bool or mask.shape[-2:] != (blocks, blocks) or not broadcasts:
        expected = [*q.shape[:2], blocks, blocks]
        raise InputError(f"mask must be bool and broadcast to {expected}, not {mask.dtype} {list(mask.shape)}.")
    if not mask.any(-1).all():
        raise InputError("mask has a row with nothing kept. Keep at least one key block for each query block.")
    bits = pack_bits(mask.to(q.device)).expand(leading[0], q.shape[1], -1, -1)
    chosen, _ = choose_backend(backend, q, k, v, obstacle=block_obstacle(block_size))
    return attend(q, k, v, bits, pattern, exact_tokens, key_mask if key_mask is None else key_mask.to(q.device), chosen)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bits: Tensor,
    pattern: Pattern,
    exact_tokens: int,
    key_mask: Tensor | None,
    backend: Backend,
    places: Tensor | None = None,
) -> Tensor:
    """`hybrid_attention` on checked inputs, with the mask as bits (1 or batch, heads, blocks, bytes).

    `key_mask` may cover only the last tokens. If those are all exact, the kernel's main loop needs no masking.
    `places` is where each token's output goes, if not to its own place.
    """
    if backend == "triton":
        from sinksparse_plugin.kernels.attention import hybrid_attention_triton

        sizes = pattern.block_size, pattern.group_size
        return hybrid_attention_triton(q, k, v, bits, *sizes, pattern.compensation, exact_tokens, key_mask, places)
    out = hybrid_attention_torch(q, k, v, unpack_bits(bits, bits.shape[2]), pattern, exact_tokens, key_mask)
    return out if places is None else torch.empty_like(q, dtype=out.dtype).index_copy_(2, places, out)
