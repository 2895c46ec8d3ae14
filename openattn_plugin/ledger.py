"""What a cache knows of its rows besides keys and values: their tokens, and which are padding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin.ops.storage import capacity_for
from sparseattn_core.errors import InputError

UNKNOWN_TOKEN = -1  # Of a row that came as an embedding, or outside `apply`. As in stock, any input matches it.


class Ledger:
    """`token_ids` and `is_real` are (batch, capacity), and their first `length` columns are in use."""

    def __init__(self) -> None:
        self.token_ids = torch.empty(0, 0, dtype=torch.int64)
        self.is_real = torch.empty(0, 0, dtype=torch.bool)
        self.length = 0
        self._padding: list[int] = []

    @property
    def real_rows(self) -> list[int]:
        """For each sequence. A decode step can't look at its mask, so its row counts as real until the next recount."""
        return [self.length - padding for padding in self._padding]

    def append(self, token_ids: Tensor, mask: Tensor | None) -> None:
        """Add tokens (batch, tokens). `mask` covers all the rows, and only its new columns are taken."""
        batch, start, end = len(token_ids), self.length, self.length + token_ids.shape[1]
        if start and batch != len(self.token_ids):
            raise InputError(f"The cache holds {len(self.token_ids)} sequences, and the input has {batch}.")
        if mask is not None and mask.shape != (batch, end):
            raise InputError(
                f"attention_mask is {list(mask.shape)}, but must cover the {start} cached tokens and the "
                f"{end - start} new ones: {[batch, end]}."
            )
        with torch.inference_mode(False):  # Or it could not be appended to outside that mode.
            if not start:
                self.token_ids = token_ids.new_empty(batch, 0, dtype=torch.int64)
                self.is_real, self._padding = self.token_ids.bool(), [0] * batch
            if end > self.token_ids.shape[1]:
                room = 0, capacity_for(end) - self.token_ids.shape[1]
                self.token_ids, self.is_real = F.pad(self.token_ids, room), F.pad(self.is_real, room, value=True)
        self.token_ids[:, start:end] = token_ids
        if mask is not None:
            self.is_real[:, start:end] = mask[:, start:]
        self.length = end

    def adopt_mask(self, mask: Tensor) -> bool:
        """Take a whole mask, and say whether it differs from what was recorded."""
        mask = mask.to(self.is_real)
        has_changed = not torch.equal(mask, self.is_real[:, : self.length])
        self.is_real[:, : self.length] = mask
        self._recount()
        return has_changed

    def truncate(self, length: int) -> None:
        self.is_real[:, length:] = True
        self.length = length
        self._recount()

    def select(self, sequences: Tensor) -> None:
        sequences = sequences.to(self.is_real.device)
        self.token_ids, self.is_real = self.token_ids[sequences], self.is_real[sequences]
        self._recount()

    def shared_prefixes(self, token_ids: Tensor, mask: Tensor | None) -> Tensor:
        """(input sequences, cached sequences): how many first tokens, and their padding, each pair has in common."""
        length = min(self.length, token_ids.shape[1])
        own_ids, is_real = self.token_ids[:, :length], self.is_real[:, :length]
        is_same = (token_ids[:, None, :length].to(own_ids) == own_ids) | (own_ids == UNKNOWN_TOKEN)
        if mask is not None:
            is_same &= mask[:, None, :length].to(is_real) == is_real
        return is_same.cumprod(-1).sum(-1)

    def _recount(self) -> None:
        self._padding = (~self.is_real[:, : self.length]).sum(-1).tolist()
