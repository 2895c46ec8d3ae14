"""Queries and keys in 8 bits: a step for each query, and one for each tile of keys."""

import torch
from torch import Tensor

from sinksparse_plugin.ops.blocks import split_blocks

KEY_TILE = 64
LIMIT = 127


def key_centre(k: Tensor) -> Tensor:
    """(batch, heads, 1, head size). Taking one vector from every key changes no weight, and leaves less to round."""
    return k[:, :, ::16].mean(2, keepdim=True, dtype=torch.promote_types(k.dtype, torch.float32))


def rounded(x: Tensor, rows: int) -> Tensor:
    """`x` (..., tokens, head size) as 8 bits hold it, with a step for each `rows` tokens. Gradients pass through."""
    tiles = split_blocks(x.detach().to(torch.promote_types(x.dtype, torch.float32)), rows, -2)
    step = (tiles.abs().amax((-2, -1), keepdim=True) / LIMIT).clamp(min=1e-30)
    return x + ((tiles / step).round() * step - tiles).flatten(-3, -2)[..., : x.shape[-2], :].to(x.dtype)
