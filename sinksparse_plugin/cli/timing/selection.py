"""`sparse_attention`, with its regrouping, scoring and correction, against dense attention."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from sinksparse_plugin.cli.timing.operator import choices_for, dense_contenders
from sinksparse_plugin.cli.timing.recording import recorded_inputs
from sinksparse_plugin.cli.timing.shapes import Shape
from sinksparse_plugin.selection.attention import sparse_attention
from sinksparse_plugin.settings import Settings
from sparseattn_core.devices import median_seconds

_LARGE = 8  # Times the recorded queries, so that logits leave the range of the attention kernel's first pass.


@dataclass(frozen=True)
class SelectionTiming:
    shape: str
    backend: str
    precision: str
    density: float
    relative_error: float  # Against dense, on the recorded inputs.
    milliseconds: dict[str, float]
    speed_ups: dict[str, float]  # Over the fastest dense back end.


def error_against_dense(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> float:
    dense = F.scaled_dot_product_attention(q[:, :, ::61], k, v).float()
    return ((out[:, :, ::61] - dense).norm() / dense.norm()).item()


def require_as_close_as_pytorch(ours: Callable[..., Tensor], recorded: Tensor) -> None:
    """Rounding changes the order, so the two paths' outputs differ. They must be equally close to dense."""
    few = recorded[:, :, :2]
    found, expected = (error_against_dense(ours(*few, backend=name), *few) for name in ("auto", "torch"))
    if not found < 1.3 * expected + 0.01:
        raise RuntimeError(
            f"The kernels' error is {found:.3f} and the PyTorch path's {expected:.3f}, so nothing was timed."
        )


@torch.no_grad()
def time_selection(
    shape: Shape, settings: Settings, density: float, device: torch.device, dtype: torch.dtype
) -> SelectionTiming:
    q, k, v = recorded = recorded_inputs(shape.heads, shape.tokens, shape.head_dim, device, dtype)
    options = {"density": density, "block_size": settings.block_size, **settings.rounding()}
    ours: Callable[..., Tensor] = partial(sparse_attention, **options)
    require_as_close_as_pytorch(ours, recorded)
    backend, pattern = choices_for(settings, q, density)

    inputs = {"recorded": (q, k, v), "random": tuple(torch.randn_like(recorded)), "large logits": (_LARGE * q, k, v)}
    dense = dense_contenders((q, k, v))
    calls = min(max(2**37 // (shape.heads * shape.tokens**2), 1), 10)  # In a row, as a model's layers come.
    seconds = median_seconds(dense | {name: partial(ours, *x) for name, x in inputs.items()}, device, 5, calls)
    return SelectionTiming(
        shape=shape.name,
        backend=backend,
        precision=pattern.bits,
        density=density,
        relative_error=error_against_dense(ours(q, k, v), q, k, v),
        milliseconds={name: 1e3 * time for name, time in seconds.items()},
        speed_ups={name: min(map(seconds.__getitem__, dense)) / seconds[name] for name in inputs},
    )
