"""RoPE as transformers' Llama has it: coordinate j rotates with coordinate j + d/2."""

import torch
from torch import Tensor


def _rotate_half(x: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def cos_sin(positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    angles = positions[..., None].float() * frequencies.to(positions.device, torch.float32).repeat(2)
    return angles.cos(), angles.sin()


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """`x` (..., tokens, head dim) rotated to `positions` (..., tokens). Negative positions undo that."""
    cos, sin = cos_sin(positions, frequencies)
    return x * cos + _rotate_half(x) * sin


def rotate_moment(moment: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """The second moment (..., head dim, head dim) of vectors that are rotated to each of `positions` alike."""
    cos, sin = cos_sin(positions, frequencies)
    cross = _rotate_half(moment)
    mixed = cross * (cos.T @ sin)
    return (moment * (cos.T @ cos) + mixed + mixed.mT + _rotate_half(cross.mT) * (sin.T @ sin)) / len(positions)
