"""Cutting the token axis into blocks, and the input checks that the operators share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparseattn_core.errors import InputError
from sparseattn_core.jit import cdiv

_KERNEL_BLOCK_SIZES = (64, 128)


def count_blocks(tokens: int, size: int) -> int:
    return cdiv(tokens, size)


def split_blocks(x: Tensor, size: int, dim: int, fill: float = 0.0) -> Tensor:
    """Turn the negative axis `dim` into (blocks, size), filling up a short last block."""
    padded = F.pad(x, (0, 0) * (-dim - 1) + (0, -x.shape[dim] % size), value=fill)
    return padded.unflatten(dim, (padded.shape[dim] // size, size))


def valid_tokens(k: Tensor, key_mask: Tensor | None) -> Tensor:
    """bool (batch, tokens), from a key mask that covers only the last tokens, or from none."""
    if key_mask is None:
        return torch.ones(k.shape[0], k.shape[2], dtype=torch.bool, device=k.device)
    return F.pad(key_mask, (k.shape[2] - key_mask.shape[1], 0), value=True)


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def unsupported_block_reason(block_size: int) -> str | None:
    return None if block_size in _KERNEL_BLOCK_SIZES else f"the block size is {block_size}, not 64 or 128"


def check_inputs(tensors: dict[str, Tensor], block_size: int, exact_tokens: int, key_mask: Tensor | None) -> None:
    q = tensors["q"]
    if q.ndim != 4 or q.numel() == 0 or not q.is_floating_point():
        raise InputError(f"q must be floating point, (batch, heads, tokens, head size), not {q.dtype} {list(q.shape)}.")
    for name, tensor in tensors.items():
        if (tensor.shape, tensor.dtype, tensor.device) != (q.shape, q.dtype, q.device):
            raise InputError(
                f"{name} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}, "
                f"but must be like q: {q.dtype} {list(q.shape)} on {q.device}."
            )
    if not isinstance(block_size, int) or block_size < 1:
        raise InputError(f"block_size must be a positive integer, not {block_size!r}.")
    batch, _, tokens, _ = q.shape
    if not 0 <= exact_tokens < tokens:
        raise InputError(f"exact_tokens must be from 0 to {tokens - 1}, not {exact_tokens}.")
    if key_mask is not None and (key_mask.dtype != torch.bool or key_mask.shape != (batch, tokens)):
        raise InputError(f"key_mask must be bool {[batch, tokens]}, not {key_mask.dtype} {list(key_mask.shape)}.")
