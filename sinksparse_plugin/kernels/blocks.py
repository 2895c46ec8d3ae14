"""Tokens in blocks, as the mean queries' kernels and their PyTorch reference take them."""

from typing import NamedTuple

from torch import Tensor

from sparseattn_core.block_sparse.kernels.operands import Groups, Operands
from sparseattn_core.jit import cdiv


class Blocks(NamedTuple):
    tokens: Operands
    groups: Groups  # With the mean queries.
    block_size: int
    exact_tokens: int  # The last so many lie outside the blocks.
    key_mask: Tensor | None  # (batch, exact tokens)
    num_keys: Tensor | None = None  # As in a `BlockMask`.

    @property
    def seq_len(self) -> int:
        return self.tokens.k.shape[2]

    @property
    def masked(self) -> int:
        return self.seq_len - self.exact_tokens

    @property
    def num_blocks(self) -> int:
        return cdiv(self.masked, self.block_size)

    @property
    def num_columns(self) -> int:
        """The blocks, and then the exact tokens, cut where the blocks would go on, as 8-bit tiles are."""
        exact_span = self.exact_tokens and self.masked % self.block_size + self.exact_tokens
        return self.num_blocks + cdiv(exact_span, self.block_size)
