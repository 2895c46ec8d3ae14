"""Samples of tokens that need no random number."""

import functools

import torch
from torch import Tensor


@functools.lru_cache(maxsize=64)
def spread_positions(count: int, length: int, device: torch.device) -> Tensor:
    """By the golden ratio, which spreads them evenly and matches no grid's width. They repeat if there are too few."""
    with torch.inference_mode(False):
        return (torch.arange(count, device=device) * 40503 % 2**16 * length >> 16).int()


def sample_positions(count: int, length: int, valid_mask: Tensor | None, device: torch.device) -> Tensor:
    """int32 (2, count): valid queries, and valid keys. `valid_mask` is (2, length)."""
    if valid_mask is None:
        return spread_positions(count, length, device).expand(2, -1)
    ranks = spread_positions(count, 2**16, device) * valid_mask.sum(1, keepdim=True) >> 16
    return (~valid_mask).byte().argsort(stable=True).gather(1, ranks).int()
