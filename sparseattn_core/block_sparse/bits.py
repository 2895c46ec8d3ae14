"""Block masks as bits: key block c of a row is bit c % 8 of byte c // 8."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pack_bits(mask: Tensor) -> Tensor:
    """bool (..., n) to uint8 (..., ceil(n / 8))."""
    octets = F.pad(mask, (0, -mask.shape[-1] % 8)).unflatten(-1, (-1, 8)).to(torch.uint8)
    return (octets << _shifts(mask)).sum(-1, dtype=torch.uint8)


def unpack_bits(bits: Tensor, length: int) -> Tensor:
    return ((bits[..., None] >> _shifts(bits)) & 1).flatten(-2)[..., :length].bool()


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)
