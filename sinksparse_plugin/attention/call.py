"""The transformer call that a layer is in."""

from typing import NamedTuple

Grid = tuple[int, int, int]  # Frames, rows and columns of tokens.


class Call(NamedTuple):
    """What a processor can't see of the transformer call that it is in."""

    grid: Grid | None = None  # Only an adapter knows it.
    noise_level: float | None = None  # From 1, pure noise, down to 0. It is read only if the handler needs it.
    gridless_reason: str = ""  # Why there is no grid, if there is none.
    side_lengths: frozenset[int] = frozenset()  # Of short inputs beside the latents, such as the text or the audio.


def format_grid(grid: Grid) -> str:
    return "×".join(map(str, grid))
