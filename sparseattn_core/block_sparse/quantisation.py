"""Queries and keys in 8 bits: a scale for each query, and one for each tile of keys."""

from torch import Tensor

from sparseattn_core.block_sparse.blocks import split_blocks, valid_tokens
from sparseattn_core.block_sparse.kernels.constants import INT8_LIMIT
from sparseattn_core.precision import at_least_float32

_SAMPLE_STRIDE = 16


def without_padding(k: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The keys with their centre in place of any padding, and that centre (batch, heads, 1, head dim).

    Taking one vector from every key changes no weight, and leaves less to round.
    """
    sample = at_least_float32(k[:, :, ::_SAMPLE_STRIDE])
    if key_mask is None:
        return k, sample.mean(2, keepdim=True)
    valid_mask = valid_tokens(k, key_mask)[:, None, :, None]
    is_sampled = valid_mask[:, :, ::_SAMPLE_STRIDE]
    centre = sample.where(is_sampled, 0).sum(2, keepdim=True) / is_sampled.sum(2, keepdim=True).clamp(min=1)
    return k.where(valid_mask, centre.to(k.dtype)), centre


def rounded(x: Tensor, tile_size: int) -> Tensor:
    """`x` (..., tokens, head dim) in 8 bits, with a scale for each `tile_size` tokens. It passes gradients."""
    tiles = split_blocks(at_least_float32(x.detach()), tile_size, -2)
    scale = (tiles.abs().amax((-2, -1), keepdim=True) / INT8_LIMIT).clamp(min=1e-30)
    return x + ((tiles / scale).round() * scale - tiles).flatten(-3, -2)[..., : x.shape[-2], :].to(x.dtype)
