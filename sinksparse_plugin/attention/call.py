"""The transformer call that a layer is in."""

from typing import NamedTuple

Grid = tuple[int, int, int]  # Frames, rows and columns of tokens.


class Call(NamedTuple):
    """What a processor can't see of the transformer call that it is in."""

    grid: Grid
    noise_level: float  # From 1, pure noise, down to 0.


def format_grid(grid: Grid) -> str:
    return "×".join(map(str, grid))
