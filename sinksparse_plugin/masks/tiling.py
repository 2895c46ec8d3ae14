"""The tiled order, in which a block is a small box of the grid and a group a smaller one, not a strip of a row."""

import functools
import math

import torch
from torch import Tensor

_DOUBLINGS = (2, 1, 2, 1, 0)  # Columns and rows twice as often as frames: neighbouring frames are less alike.


def tiled_order(grid: tuple[int, int, int], block_size: int) -> Tensor:
    """The row-order position of each token of the tiled order. Masks depend on it, so it is part of their format.

    A box doubles along the axes of `_DOUBLINGS` in turn, while the grid allows, and its tokens follow a Z-curve. The
    grid isn't padded. Whole boxes come first, so that the short ones at its edges put only each other out of step.
    """
    coordinates = torch.unravel_index(torch.arange(math.prod(grid), device="cpu"), grid)
    sides, curve = [1, 1, 1], torch.zeros_like(coordinates[0])
    for axis in _DOUBLINGS * block_size.bit_length():
        if 2 * math.prod(sides) <= block_size and 2 * sides[axis] <= grid[axis]:
            curve += coordinates[axis] // sides[axis] % 2 * math.prod(sides)
            sides[axis] *= 2
    edge = box = torch.zeros_like(curve)
    for coordinate, side, extent in zip(coordinates, sides, grid, strict=True):
        edge = 2 * edge + (coordinate // side == extent // side)
        box = box * extent + coordinate // side
    return ((edge * math.prod(grid) + box) * block_size + curve).argsort()


@functools.lru_cache(maxsize=16)
def tiling(grid: tuple[int, int, int], block_size: int, tokens: int, device: torch.device) -> Tensor:
    """The order for a sequence whose tokens after the grid stay in place."""
    with torch.inference_mode(False):  # A later call may need gradients.
        rest = torch.arange(math.prod(grid), tokens, device="cpu")
        return torch.cat([tiled_order(grid, block_size), rest]).to(device, torch.int32)
