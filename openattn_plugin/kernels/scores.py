"""The two-level search's 16-bit scores, as the kernels and the PyTorch path both rank them. It imports no Triton."""

import functools
import math

import torch
from torch import Tensor

from openattn_plugin.kernels.constants import NO_SCORE


def ranked_scores(scores: Tensor) -> Tensor:
    """Integers in the order of the scores as float16, which is how the kernel keeps them."""
    bits = scores.nan_to_num(0).clamp(-60_000, 60_000).half().view(torch.int16).int()
    return bits ^ (bits >> 15 & 0x7FFF)


@functools.cache
def least_score(least_weight: float) -> int:
    """The rank that a token must beat to have this share of a query's weight."""
    return int(ranked_scores(torch.tensor(math.log(least_weight), device="cpu"))) if least_weight else NO_SCORE
