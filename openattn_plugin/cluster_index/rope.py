"""RoPE, which turns pairs of a head's coordinates by angles that grow with the position."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Rotation(NamedTuple):
    """One layer's RoPE. With n frequencies it turns the first 2n coordinates, which may be none."""

    frequencies: Tensor
    is_interleaved: bool = False  # Whether coordinate 2j turns with 2j + 1, as in GLM. In Llama, j turns with j + n.


NO_ROTATION = Rotation(torch.empty(0, device="cpu"))


def _quarter_turn(x: Tensor, rotation: Rotation) -> Tensor:
    count = len(rotation.frequencies)
    turned, rest = x.split([2 * count, x.shape[-1] - 2 * count], dim=-1)
    if rotation.is_interleaved:
        return torch.cat([torch.stack([-turned[..., 1::2], turned[..., ::2]], dim=-1).flatten(-2), rest], dim=-1)
    return torch.cat([-turned[..., count:], turned[..., :count], rest], dim=-1)


def _cos_sin(positions: Tensor, rotation: Rotation, head_dim: int) -> tuple[Tensor, Tensor]:
    frequencies = rotation.frequencies.to(positions.device, torch.float32)
    frequencies = frequencies.repeat_interleave(2) if rotation.is_interleaved else frequencies.repeat(2)
    if len(frequencies) < head_dim:
        frequencies = F.pad(frequencies, (0, head_dim - len(frequencies)))
    angles = positions[..., None].float() * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, positions: Tensor, rotation: Rotation) -> Tensor:
    """`x` (..., tokens, head dim) rotated to `positions` (..., tokens). Negative positions undo that."""
    cos, sin = _cos_sin(positions, rotation, x.shape[-1])
    return x * cos + _quarter_turn(x, rotation) * sin


def rotate_moment(moment: Tensor, positions: Tensor, rotation: Rotation) -> Tensor:
    """The second moment (..., head dim, head dim) of vectors that are rotated to each of `positions` alike."""
    cos, sin = _cos_sin(positions, rotation, moment.shape[-1])
    cross = _quarter_turn(moment, rotation)
    mixed, turned = cross * (cos.T @ sin), _quarter_turn(cross.mT, rotation)
    return (moment * (cos.T @ cos) + mixed + mixed.mT + turned * (sin.T @ sin)) / len(positions)
