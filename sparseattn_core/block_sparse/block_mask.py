"""A mask as the operators take it."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparseattn_core.block_sparse.bits import unpack_bits


class BlockMask(NamedTuple):
    bits: Tensor  # uint8 (1 or batch, heads, blocks, bytes)
    # int32: for each row, a block whose logits are among its largest. Without it the diagonal is taken for that, and a
    # bad guess costs only time.
    references: Tensor | None = None
    # An int32 scalar, at least 1: only so many first keys exist. Unlike a key mask, this costs the kernels nothing. It
    # can't go with exact tokens or with a key mask.
    num_keys: Tensor | None = None

    def unpacked(self) -> Tensor:
        return unpack_bits(self.bits, self.bits.shape[2])

    def key_mask(self, k: Tensor, given: Tensor | None) -> Tensor | None:
        """`given`, or the key mask that says what `num_keys` does."""
        return (
            given
            if self.num_keys is None
            else (torch.arange(k.shape[2], device=k.device) < self.num_keys).expand(len(k), -1)
        )
