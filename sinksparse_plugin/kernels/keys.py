"""Keys and values in blocks, as the mean queries' kernels and their PyTorch reference take them."""

from typing import NamedTuple

from torch import Tensor

from sparseattn_core.jit import cdiv


class Keys(NamedTuple):
    k: Tensor  # (batch, heads, tokens, head dim)
    v: Tensor
    pooled_k: Tensor  # (batch, heads, groups, head dim), filled up to whole tiles.
    pooled_v: Tensor
    log2_counts: Tensor  # (batch, groups)
    block_size: int
    exact_tokens: int  # The last so many lie outside the blocks.
    key_mask: Tensor | None  # (batch, exact tokens)
    num_keys: Tensor | None = None  # As in a `BlockMask`.

    @property
    def masked(self) -> int:
        return self.k.shape[2] - self.exact_tokens

    @property
    def num_blocks(self) -> int:
        return cdiv(self.masked, self.block_size)

    @property
    def num_columns(self) -> int:
        """The blocks, and after them the exact tokens, cut into blocks too."""
        return self.num_blocks + cdiv(self.exact_tokens, self.block_size)
