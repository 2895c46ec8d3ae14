"""Rotary position as transformers' Llama has it: coordinate j turns with coordinate j + d/2."""

import torch
from torch import Tensor


def _quarter_turn(x: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def _cos_sin(positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    angles = positions[..., None].float() * frequencies.to(positions.device, torch.float32).repeat(2)
    return angles.cos(), angles.sin()


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """`x` (..., tokens, head size) turned to `positions` (..., tokens). Negative positions undo that."""
    cos, sin = _cos_sin(positions, frequencies)
    return x * cos + _quarter_turn(x) * sin


def rotate_moment(moment: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """The second moment (..., head size, head size) of vectors that are turned to each of `positions` alike."""
    cos, sin = _cos_sin(positions, frequencies)
    cross = _quarter_turn(moment)
    mixed = cross * (cos.T @ sin)
    return (moment * (cos.T @ cos) + mixed + mixed.mT + _quarter_turn(cross.mT) * (sin.T @ sin)) / len(positions)
