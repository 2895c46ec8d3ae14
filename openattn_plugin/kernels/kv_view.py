"""Where a layer's keys and values are, as the kernels and the PyTorch path find them."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class KVView(NamedTuple):
    """Keys and values in blocks: (blocks, KV heads, block size, head dim), with the same strides.

    A slot is a sequence's place in the cache and in the cluster index. With no block table, block n holds the whole
    of slot n, which is contiguous storage. With one, blocks may be anywhere, and slots may share them.
    """

    keys: Tensor
    values: Tensor
    block_table: Tensor | None = None  # int32 (slots, blocks of a slot), contiguous.

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(slots, KV heads, the tokens that a slot can hold, head dim)"""
        blocks, num_kv_heads, block_size, head_dim = self.keys.shape
        num_slots, blocks_each = (blocks, 1) if self.block_table is None else self.block_table.shape
        return num_slots, num_kv_heads, blocks_each * block_size, head_dim

    def of_slot(self, slot: int) -> Self:
        """A view that has this slot alone."""
        if self.block_table is None:
            return self._replace(keys=self.keys[slot, None], values=self.values[slot, None])
        return self._replace(block_table=self.block_table[slot, None])

    def read(self, stored: Tensor, slot: int, positions: Tensor) -> Tensor:
        """One slot's `keys` or `values` at `positions` (tokens,): (KV heads, tokens, head dim)."""
        if self.block_table is None:
            return stored[slot, :, positions]
        block_size = stored.shape[2]
        return stored[self.block_table[slot, positions // block_size], :, positions % block_size].transpose(0, 1)

    def gather(self, stored: Tensor, positions: Tensor, slots: Tensor | None = None) -> Tensor:
        """`keys` or `values` at each head's `positions` (batch, heads, tokens), with zeros for the position -1.

        The heads may be query heads. `slots` has each sequence's slot, if that isn't its place in the batch.
        """
        (batch_size, num_heads, _), (_, num_kv_heads, block_size, head_dim) = positions.shape, stored.shape
        blocks = (torch.arange(batch_size, device=positions.device) if slots is None else slots.long())[:, None, None]
        kv_heads = torch.arange(num_heads, device=positions.device)[:, None] // (num_heads // num_kv_heads)
        in_block = positions.clamp(min=0).long()
        if self.block_table is not None:
            blocks, in_block = self.block_table[blocks, in_block // block_size].long(), in_block % block_size
        # As one list of vectors, since `index_select` is several times faster on a CPU than indexing by three tensors.
        strides = [stride // head_dim for stride in stored.stride()[:3]]
        count = 1 + sum(stride * (size - 1) for stride, size in zip(strides, stored.shape, strict=False))
        places = blocks * strides[0] + kv_heads * strides[1] + in_block * strides[2]
        vectors = stored.as_strided((count, head_dim), (head_dim, 1)).index_select(0, places.flatten())
        return vectors.view(*positions.shape, head_dim).where(positions[..., None] >= 0, 0)
