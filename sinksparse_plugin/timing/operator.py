"""The operator, with its pooling and its block lists, against dense attention and FlexAttention."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from sinksparse_plugin.ops.attention import attend
from sinksparse_plugin.ops.bits import pack_bits
from sinksparse_plugin.ops.blocks import block_obstacle, count_blocks
from sinksparse_plugin.ops.pattern import Pattern
from sinksparse_plugin.ops.tiling import tiling
from sinksparse_plugin.settings import Settings
from sinksparse_plugin.timing.shapes import Shape
from sparseattn_core.backends import choose_backend
from sparseattn_core.devices import median_seconds, require_close


@dataclass(frozen=True)
class OperatorTiming:
    shape: str
    backend: str
    density: float
    relative_error: float  # Against the PyTorch path in float32, on the first and last heads.
    milliseconds: dict[str, float]
    speed_up: float  # Over the fastest dense back end.
    teraflops: float  # Of the kept blocks and the pooled groups.


@torch.no_grad()
def time_operator(
    shape: Shape, pattern: Settings, density: float, device: torch.device, dtype: torch.dtype
) -> OperatorTiming:
    # Tokens before heads in memory, as the models have them.
    q, k, v = torch.randn(3, 1, shape.tokens, shape.heads, shape.head_size, device=device, dtype=dtype).transpose(2, 3)
    masked, exact = math.prod(shape.grid), shape.caption_tokens
    blocks = count_blocks(masked, pattern.block_size)
    ranks = torch.rand(1, shape.heads, blocks, blocks, device=device).argsort(-1)
    kept_in_row = (density * blocks + torch.rand(1, shape.heads, blocks, 1, device=device)).floor().clamp(min=1)
    mask = ranks < kept_in_row
    bits = pack_bits(mask)
    backend, _ = choose_backend("auto", q, obstacle=block_obstacle(pattern.block_size))

    def reference(of: Pattern) -> Tensor:
        wide_q, wide_k, wide_v = (x[:, [0, -1]].float() for x in (q, k, v))
        return attend(wide_q, wide_k, wide_v, bits[:, [0, -1]], of, exact, None, "torch")

    dense = {"cuDNN": SDPBackend.CUDNN_ATTENTION} if device.type == "cuda" else {}
    dense["flash"] = SDPBackend.FLASH_ATTENTION
    contenders: dict[str, Callable[[], Tensor]] = {name: partial(_dense, q, k, v, b) for name, b in dense.items()}
    if backend == "triton":
        contenders["flex"] = _flex(q, k, v, mask, pattern.block_size, exact)
        uncompensated = reference(pattern.model_copy(update={"compensation": "none"}))
        require_close(contenders["flex"]()[:, [0, -1]], uncompensated, "FlexAttention")
    order = tiling(shape.grid, pattern.block_size, shape.tokens, device) if pattern.order == "tiled" else None

    def ours() -> Tensor:
        if order is not None:  # A layer reorders its input, which is the size of v.
            v.transpose(1, 2).flatten(2).index_select(1, order)
        return attend(q, k, v, bits, pattern, exact, None, backend, order)

    contenders["ours"] = ours
    found = ours()[:, [0, -1]]
    error = require_close(found if order is None else found[:, :, order], reference(pattern), "The operator")
    seconds = median_seconds(contenders, device, rounds=5, calls=min(max(2**36 // (shape.heads * masked**2), 1), 5))
    kept = mask.float().mean().item()
    pooled = 0 if pattern.compensation == "none" else 1 / pattern.group_size
    pairs = (kept + pooled) * masked**2 + shape.tokens**2 - masked**2
    return OperatorTiming(
        shape=shape.name,
        backend=backend,
        density=kept,
        relative_error=error,
        milliseconds={name: 1e3 * time for name, time in seconds.items()},
        speed_up=min(seconds[name] for name in dense) / seconds["ours"],
        teraflops=4 * shape.heads * shape.head_size * pairs / seconds["ours"] / 1e12,
    )


def _dense(q: Tensor, k: Tensor, v: Tensor, backend: SDPBackend) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v)


def _flex(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, block_size: int, exact: int) -> Callable[[], Tensor]:
    """Compiled FlexAttention on the same blocks, all declared full, which is its fast path. It compensates nothing."""
    mask = F.pad(mask, (0, count_blocks(exact, block_size)) * 2, value=True)
    counts, lists = mask.sum(-1).int(), mask.byte().argsort(dim=-1, descending=True, stable=True).int()
    block_mask = BlockMask.from_kv_blocks(
        torch.zeros_like(counts), torch.zeros_like(lists), counts, lists, block_size, seq_lengths=(q.shape[2],) * 2
    )
    options: Any = {"BLOCK_M": block_size, "BLOCK_N": block_size} if block_size < 128 else None
    return partial(torch.compile(flex_attention, dynamic=False), q, k, v, block_mask=block_mask, kernel_options=options)
