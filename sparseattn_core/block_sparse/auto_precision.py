"""What `precision="auto"` means on a card. docs/benchmarks.md has the measurements."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparseattn_core.backends import Backend
from sparseattn_core.block_sparse.pattern import Pattern

MOST_DENSITY_IN_8_BITS = 0.3  # Above it sparsity loses so little that the rounding would show.
_LEAST_GAIN = 1.05  # Of the attention kernel. Rounding the operands costs about as much.


def with_precision_chosen(pattern: Pattern, like: Tensor, backend: Backend, density: float) -> Pattern:
    """`like` has the operands' device and dtype, and the head size as its last axis."""
    if pattern.precision != "auto":
        return pattern
    is_sparse = round(density, 2) <= MOST_DENSITY_IN_8_BITS  # Masks only come near the density that was asked for.
    may_round = backend == "triton" and like.is_cuda and not pattern.int8_qk and is_sparse
    rounding = _fastest(like.device, like.dtype, like.shape[-1], pattern.block_size) if may_round else {}
    return pattern.model_copy(update={"precision": "16bit"} | rounding)


@functools.cache
def _fastest(device: torch.device, dtype: torch.dtype, head_dim: int, block_size: int) -> dict[str, Any]:
    """On Hopper the softmax weights take longer to make in FP8 than their product saves, so only int8 is tried."""
    from sparseattn_core.block_sparse.kernels.tiles import has_fp8, is_hopper
    from sparseattn_core.block_sparse.kernels.trials import gain_of_8_bits

    rounds_values = has_fp8(device) and not is_hopper(device)
    if gain_of_8_bits(device, dtype, head_dim, block_size, rounds_values) < _LEAST_GAIN:
        return {}
    return {"precision": "8bit"} if rounds_values else {"int8_qk": True}
