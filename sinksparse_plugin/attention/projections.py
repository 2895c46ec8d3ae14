"""A layer's queries, keys and values as its projections leave them, with all that is still to be done to them."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparseattn_core.precision import at_least_float32


class Projections(NamedTuple):
    q: Tensor  # (batch, tokens, heads, head dim), in the model's order.
    k: Tensor
    v: Tensor
    # (1 or batch, tokens, head dim / 2): each pair of neighbouring coordinates rotates by one angle. With None, the
    # queries and keys are finished, and have no norm to come either.
    cos: Tensor | None = None
    sin: Tensor | None = None
    # Of an RMS norm: over each head if it is as long as one, and otherwise over all heads.
    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    eps: float = 0.0
    # Whether the kernels may overwrite q, k and v. These are then contiguous, of one shape, and have RoPE to come.
    is_disposable: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in self if isinstance(x, Tensor)]

    def prepared(self, order: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """As they enter the softmax, with the tokens in `order`: (batch, heads, tokens, head dim)."""
        q, k = self._with_rope(self.q, self.q_weight), self._with_rope(self.k, self.k_weight)
        q, k, v = ((x if order is None else x.index_select(1, order)).transpose(1, 2) for x in (q, k, self.v))
        return q, k, v

    def _with_rope(self, x: Tensor, weight: Tensor | None) -> Tensor:
        if self.cos is None or self.sin is None:
            return x
        wide = at_least_float32(x)
        if weight is not None:
            spans = wide.reshape(*x.shape[:2], -1, len(weight))
            wide = torch.rms_norm(spans, weight.shape, weight.to(wide.dtype), self.eps)
        pairs = torch.view_as_complex(wide.reshape(*x.shape[:3], -1, 2))
        rotations = torch.complex(self.cos.to(wide.dtype), self.sin.to(wide.dtype))[:, :, None]
        return torch.view_as_real(pairs * rotations).flatten(-2).to(self.v.dtype)
