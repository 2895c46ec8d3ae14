"""The transformer call that a layer is in."""

from typing import NamedTuple

from torch import Tensor

Grid = tuple[int, int, int]  # Frames, rows and columns of tokens.


class Call(NamedTuple):
    """What a processor can't see of the transformer call that it is in."""

    grid: Grid
    noise_level: float  # From 1, pure noise, down to 0.
    like: Tensor  # (0, heads, head dim), with the queries' device and dtype, and their need for gradients.


def format_grid(grid: Grid) -> str:
    return "×".join(map(str, grid))
