"""Hybrid attention: the kept blocks exactly, and pooled groups for the rest."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from sparseattn_core.backends import Backend, choose_backend
from sparseattn_core.block_sparse.auto_precision import with_precision_chosen
from sparseattn_core.block_sparse.bits import pack_bits
from sparseattn_core.block_sparse.block_mask import BlockMask
from sparseattn_core.block_sparse.blocks import check_inputs, count_blocks, needs_gradients, unsupported_block_reason
from sparseattn_core.block_sparse.kernels.constants import GROUPS_IN_BLOCK
from sparseattn_core.block_sparse.kernels.operands import Groups, Operands
from sparseattn_core.block_sparse.pattern import Compensation, Pattern, Precision
from sparseattn_core.block_sparse.reference import hybrid_attention_torch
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
    int8_qk: bool = False,
    precision: Precision = "16bit",
    backend: Backend = "auto",
) -> Tensor:
    """One softmax over the logits of the kept blocks, and those of mean-pooled groups plus the log of their size.

    Args:
        q, k, v: (batch, heads, tokens, head dim), of any length.
        mask: bool, broadcastable to (batch, heads, blocks, blocks). True keeps a (query block, key block) pair.
        compensation: "paper" pools every key, "disjoint" only those of blocks left out, "none" none.
        exact_tokens: The last so many tokens, such as a caption, lie outside the mask. They attend to every key,
            every query attends to them, and they are never pooled.
        key_mask: bool (batch, tokens). False marks padding, which is neither attended to nor pooled.
        int8_qk: Multiply queries and keys in 8 bits.
        precision: "8bit" multiplies the weights and values in 8 bits too. "auto" does where that is faster.
    """
    is_opaque = torch.compiler.is_compiling() and not needs_gradients(q, k, v)
    options = block_size, group_size, compensation, exact_tokens, key_mask, int8_qk, precision, backend
    return (_operator if is_opaque else _hybrid_attention)(q, k, v, mask, *options).transpose(1, 2)


def _hybrid_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    block_size: int,
    group_size: int,
    compensation: str,
    exact_tokens: int,
    key_mask: Tensor | None,
    int8_qk: bool,
    precision: str,
    backend: str,
) -> Tensor:
    check_inputs({"q": q, "k": k, "v": v}, block_size, exact_tokens, key_mask)
    values = {"block_size": block_size, "group_size": group_size, "compensation": compensation, "int8_qk": int8_qk}
    pattern = Pattern.parse(values | {"precision": precision}, "hybrid_attention")
    blocks = count_blocks(q.shape[2] - exact_tokens, block_size)
    leading = (1,) * (4 - mask.ndim) + mask.shape[:-2]
    broadcasts = len(leading) == 2 and all(n in (1, full) for n, full in zip(leading, q.shape[:2], strict=True))
    if mask.dtype != torch.bool or mask.shape[-2:] != (blocks, blocks) or not broadcasts:
        expected = [*q.shape[:2], blocks, blocks]
        raise InputError(f"mask must be bool and broadcast to {expected}, not {mask.dtype} {list(mask.shape)}.")
    if not mask.any(-1).all():
        raise InputError("mask has a row with nothing kept. Keep at least one key block for each query block.")
    packed = BlockMask(pack_bits(mask.to(q.device)).expand(leading[0], q.shape[1], -1, -1))
    chosen, _ = choose_backend(cast(Backend, backend), q, k, v, unsupported_reason=unsupported_block_reason(block_size))
    key_mask = key_mask if key_mask is None else key_mask.to(q.device)
    if precision == "auto":
        pattern = with_precision_chosen(pattern, q, chosen, mask.float().mean().item())
    return attend(q, k, v, packed, pattern, exact_tokens, key_mask, chosen).contiguous()


_operator = torch.library.custom_op(
    "sinksparse::hybrid_attention", _hybrid_attention, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_operator.register_fake(lambda q, *others: q.new_empty(q.transpose(1, 2).shape))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: BlockMask,
    pattern: Pattern,
    exact_tokens: int,
    key_mask: Tensor | None,
    backend: Backend,
    places: Tensor | None = None,
) -> Tensor:
    """On checked inputs: (batch, tokens, heads, head dim).

    Args:
        places: int32 (tokens,) or (heads, tokens): where each query's output goes, or -1 for nowhere. The places that
            are used must be the first ones, and the others hold anything.
    """
    key_mask = None if key_mask is None else key_mask.contiguous()
    with torch.cuda.device_of(q):
        operands = as_multiplied(Operands(q, k, v), None, pattern, exact_tokens, key_mask, backend)
        return attend_operands(*operands, mask, pattern, exact_tokens, key_mask, backend, places)


def as_multiplied(
    tokens: Operands,
    groups: Groups | None,
    pattern: Pattern,
    exact_tokens: int,
    key_mask: Tensor | None,
    backend: Backend,
    overwrites: bool = False,
) -> tuple[Operands, Groups | None]:
    """As the kernels need them: aligned, pooled unless that has been done, and rounded if the pattern says so.

    With `overwrites`, the contiguous queries and keys are rounded in their own memory.
    """
    if backend != "triton":
        return tokens, groups
    from sparseattn_core.block_sparse.kernels import pooling, quantisation, tiles

    tokens = Operands(*map(tiles.aligned, tokens[:3]))
    if groups is None and pattern.compensation != "none":
        groups = pooling.pool(tokens.k, tokens.v, key_mask, tokens.k.shape[2] - exact_tokens, pattern.group_size)
    if not pattern.rounds_keys:
        return tokens, groups
    rounds_values = pattern.rounds_values and tiles.has_fp8(tokens.k.device)
    return quantisation.quantise_all(tokens, groups, key_mask, rounds_values, overwrites)


def attend_operands(
    tokens: Operands,
    groups: Groups | None,
    mask: BlockMask,
    pattern: Pattern,
    exact_tokens: int,
    key_mask: Tensor | None,
    backend: Backend,
    places: Tensor | None,
    corrections: Tensor | None = None,
    scale: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`attend`, on the current device, for a caller that has the operands `as_multiplied` and a contiguous key mask.

    Args:
        corrections: (batch, heads, 4 × blocks, head dim), each added to the outputs of a quarter of a query block.
        out: Contiguous memory for the kernels' result.
    """
    if backend == "triton":
        from sparseattn_core.block_sparse.kernels.attention import hybrid_attention_triton

        return hybrid_attention_triton(
            tokens, groups, mask, exact_tokens, key_mask, places, corrections, scale, out,
            block_size=pattern.block_size, group_size=pattern.group_size, compensation=pattern.compensation,
        )  # fmt: skip
    q, k, v = tokens[:3]
    scaled, masked = q if scale is None else q * (scale * q.shape[3] ** 0.5), q.shape[2] - exact_tokens
    out = hybrid_attention_torch(scaled, k, v, mask.unpacked(), pattern, exact_tokens, mask.key_mask(k, key_mask))
    if corrections is not None:
        added = corrections.repeat_interleave(pattern.block_size // GROUPS_IN_BLOCK, 2)[:, :, :masked]
        out = out + F.pad(added, (0, 0, 0, exact_tokens))
    if places is not None:
        sources = places.where(places >= 0, q.shape[2]).argsort()
        out = out[:, torch.arange(q.shape[1], device=q.device)[:, None], sources]
    return out.transpose(1, 2).to(q.dtype)
