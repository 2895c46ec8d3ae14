"""For which sizes blocks are selected at run time. docs/benchmarks.md has the measurements."""

import functools
import math
from typing import Any, NamedTuple

import torch

from sinksparse_plugin.selection.attention import FEWEST_BLOCKS
from sparseattn_core.backends import Backend, choose_backend
from sparseattn_core.block_sparse.blocks import unsupported_block_reason

_LEAST_KERNEL_FLOPS = 2e12  # Of a sample's dense attention in a layer. Below it, launching may take as long.
_LEAST_CPU_TOKENS = 8192
_NEVER = 2**31
LEAST_TOKENS = 6144  # No model gains from fewer, on any device.
SLOWER = "sparse would be slower here, and no density was given"


class SizeRule(NamedTuple):
    block_size: int
    backend: Backend
    has_density: bool  # A density that was asked for is honoured, whether or not it is faster.


def reason_not_to_select(
    rule: SizeRule,
    num_tokens: int,
    device: torch.device,
    dtype: torch.dtype,
    num_heads: int,
    head_dim: int,
    needs_gradients: bool,
) -> str | None:
    """A compiled block can ask too, with a symbolic length."""
    if rule.has_density:
        is_short = num_tokens <= (FEWEST_BLOCKS - 1) * rule.block_size
        return f"there are fewer than {FEWEST_BLOCKS} blocks" if is_short else None
    sizes = int(num_heads), int(head_dim), int(rule.block_size)
    fewest, reason = _constant_break_even(device, dtype, *sizes, rule.backend, needs_gradients)
    return reason if num_tokens < fewest else None


@functools.cache
def _break_even(
    device: torch.device,
    dtype: torch.dtype,
    num_heads: int,
    head_dim: int,
    block_size: int,
    backend: Backend,
    needs_gradients: bool,
) -> tuple[int, str]:
    """The fewest tokens at which selecting is faster, and what to say of a call with fewer."""
    like = torch.empty(0, head_dim, device=device, dtype=dtype, requires_grad=needs_gradients)
    chosen, why_not = choose_backend(backend, like, unsupported_reason=unsupported_block_reason(block_size))
    if chosen == "triton":
        fewest = math.isqrt(int(_LEAST_KERNEL_FLOPS) // (4 * num_heads * head_dim))
    elif device.type == "cpu" and not needs_gradients:
        fewest = _LEAST_CPU_TOKENS
    else:
        return _NEVER, f"the PyTorch path would be slower, which runs since {why_not}, and no density was given"
    return max(fewest, LEAST_TOKENS, FEWEST_BLOCKS * block_size), SLOWER


@torch.compiler.assume_constant_result
def _constant_break_even(*arguments: Any) -> tuple[int, str]:
    return _break_even(*arguments)
