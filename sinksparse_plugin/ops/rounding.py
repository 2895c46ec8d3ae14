"""Queries and keys in 8 bits: a step for each query, and one for each tile of keys."""

import torch
from torch import Tensor

from sinksparse_plugin.kernels.constants import INT8_LIMIT
from sinksparse_plugin.ops.blocks import real_tokens, split_blocks

_SAMPLE_STRIDE = 16


def without_padding(k: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The keys with their centre in place of any padding, and that centre (batch, heads, 1, head size).

    Taking one vector from every key changes no weight, and leaves less to round.
    """
    sample = k[:, :, ::_SAMPLE_STRIDE].to(torch.promote_types(k.dtype, torch.float32))
    if key_mask is None:
        return k, sample.mean(2, keepdim=True)
    is_real = real_tokens(k, key_mask)[:, None, :, None]
    is_sampled = is_real[:, :, ::_SAMPLE_STRIDE]
    centre = sample.where(is_sampled, 0).sum(2, keepdim=True) / is_sampled.sum(2, keepdim=True).clamp(min=1)
    return k.where(is_real, centre.to(k.dtype)), centre


def rounded(x: Tensor, rows: int) -> Tensor:
    """`x` (..., tokens, head size) as 8 bits hold it, with a step for each `rows` tokens. Gradients pass through."""
    tiles = split_blocks(x.detach().to(torch.promote_types(x.dtype, torch.float32)), rows, -2)
    step = (tiles.abs().amax((-2, -1), keepdim=True) / INT8_LIMIT).clamp(min=1e-30)
    return x + ((tiles / step).round() * step - tiles).flatten(-3, -2)[..., : x.shape[-2], :].to(x.dtype)
