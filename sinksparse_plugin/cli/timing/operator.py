"""The operator, with all that it needs, against dense attention and FlexAttention."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask as FlexMask
from torch.nn.attention.flex_attention import flex_attention

from sinksparse_plugin.attention.layer import attend_projections
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.cli.timing.masks import unequal_masks
from sinksparse_plugin.cli.timing.shapes import Shape
from sinksparse_plugin.settings import Settings
from sparseattn_core.backends import Backend, choose_backend
from sparseattn_core.block_sparse.attention import as_multiplied, attend, attend_operands, hybrid_attention
from sparseattn_core.block_sparse.auto_precision import with_precision_chosen
from sparseattn_core.block_sparse.block_mask import BlockMask
from sparseattn_core.block_sparse.blocks import count_blocks, unsupported_block_reason
from sparseattn_core.block_sparse.kernels.operands import Operands
from sparseattn_core.block_sparse.pattern import Pattern
from sparseattn_core.devices import median_seconds, require_close

_OURS = ("ours", "fused")
UNROUNDED = {"precision": "16bit", "int8_qk": False}
_CHECKED = [0, -1]  # The heads that are compared with the PyTorch path.


@dataclass(frozen=True)
class OperatorTiming:
    shape: str
    backend: str
    precision: str
    density: float
    relative_error: float  # Against the PyTorch path in float32.
    milliseconds: dict[str, float]
    speed_ups: dict[str, float]  # Over the fastest dense back end.
    teraflops: float  # Of the kept blocks and the pooled groups, in the kernel's time.


def choices_for(settings: Settings, like: Tensor, density: float) -> tuple[Backend, Pattern]:
    backend, _ = choose_backend("auto", like, unsupported_reason=unsupported_block_reason(settings.block_size))
    return backend, with_precision_chosen(settings, like, backend, density)


def tolerance_of(pattern: Pattern) -> float:
    """Random values nearly cancel, so FP8 costs 5% of what is left, and more again in the correction's two terms."""
    return 0.12 if pattern.rounds_values else 0.03


@torch.no_grad()
def time_operator(
    shape: Shape, settings: Settings, density: float, device: torch.device, dtype: torch.dtype
) -> OperatorTiming:
    """Like the others, "ours" is given its inputs ready. Its pooling, its lists and putting its output back in the
    model's order all count. "fused" starts from the projections, so the RoPE and the order count too, and it has
    the correction by mean queries if the settings do.

    "kernel" is given its operands pooled and rounded.
    """
    q, k, v = torch.randn(3, 1, shape.tokens, shape.heads, shape.head_dim, device=device, dtype=dtype)
    angles = 2 * math.pi * torch.rand(1, shape.tokens, shape.head_dim // 2, device=device)
    given = Projections(q, k, v, angles.cos(), angles.sin(), None, None, 0.0)
    masked, exact, order = math.prod(shape.grid), shape.caption_tokens, settings.token_order(shape.grid, v)
    mask = BlockMask(unequal_masks(1, shape.heads, count_blocks(masked, settings.block_size), density, device))
    (backend, pattern), ready, kept = choices_for(settings, q, density), given.prepared(order), mask.unpacked()

    dense = dense_contenders(ready)
    contenders = dict(dense)

    if backend == "triton":
        contenders["flex"] = _flex(ready, kept, settings.block_size, exact)
        wide_q, wide_k, wide_v = (x[:, _CHECKED].float() for x in ready)
        sizes = settings.block_size, settings.group_size
        expected = hybrid_attention(wide_q, wide_k, wide_v, kept[:, _CHECKED], *sizes, "none", exact_tokens=exact)
        require_close(contenders["flex"]()[:, _CHECKED], expected, "FlexAttention")
    contenders["ours"] = partial(attend, *ready, mask, pattern, exact, None, backend, order)
    if backend == "triton":
        operands = as_multiplied(Operands(*ready), None, pattern, exact, None, backend)
        contenders["kernel"] = partial(attend_operands, *operands, mask, pattern, exact, None, backend, order)
    contenders["fused"] = partial(
        attend_projections, given, order, mask, pattern, exact, None, backend, settings.correction
    )
    few = given._replace(**{name: getattr(given, name)[:, :, _CHECKED].float() for name in "qkv"})
    unrounded, few_masks = settings.model_copy(update=UNROUNDED), BlockMask(mask.bits[:, _CHECKED])
    error = max(
        require_close(
            contenders[name]()[:, :, _CHECKED],
            attend_projections(few, order, few_masks, unrounded, exact, None, "torch", corrects),
            name,
            tolerance_of(pattern),
        )
        for name, corrects in (("ours", False), ("fused", settings.correction))
    )

    seconds = median_seconds(contenders, device, rounds=5, calls=min(max(2**36 // (shape.heads * masked**2), 1), 5))
    pooled = 0 if settings.compensation == "none" else 1 / settings.group_size
    pairs = (kept.float().mean().item() + pooled) * masked**2 + shape.tokens**2 - masked**2
    return OperatorTiming(
        shape=shape.name,
        backend=backend,
        precision=pattern.bits,
        density=kept.float().mean().item(),
        relative_error=error,
        milliseconds={name: 1e3 * time for name, time in seconds.items()},
        speed_ups={name: min(map(seconds.__getitem__, dense)) / seconds[name] for name in _OURS},
        teraflops=4 * shape.heads * shape.head_dim * pairs / seconds.get("kernel", seconds["ours"]) / 1e12,
    )


def dense_contenders(ready: tuple[Tensor, Tensor, Tensor]) -> dict[Any, Callable[[], Tensor]]:
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION} if ready[0].is_cuda else {}
    return {name: partial(_dense, ready, x) for name, x in (backends | {"flash": SDPBackend.FLASH_ATTENTION}).items()}


def _dense(ready: tuple[Tensor, Tensor, Tensor], backend: SDPBackend) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*ready)


def _flex(ready: tuple[Tensor, Tensor, Tensor], mask: Tensor, block_size: int, exact: int) -> Callable[[], Tensor]:
    """Compiled FlexAttention on the same blocks, all declared full, which is its fast path. It compensates nothing."""
    mask = F.pad(mask, (0, count_blocks(exact, block_size)) * 2, value=True)
    counts, lists = mask.sum(-1).int(), mask.byte().argsort(dim=-1, descending=True, stable=True).int()
    lengths = (ready[0].shape[2],) * 2
    flex_mask = FlexMask.from_kv_blocks(
        torch.zeros_like(counts), torch.zeros_like(lists), counts, lists, block_size, seq_lengths=lengths
    )
    options: Any = {"BLOCK_M": block_size, "BLOCK_N": block_size} if block_size < 128 else None
    return partial(torch.compile(flex_attention, dynamic=False), *ready, block_mask=flex_mask, kernel_options=options)
