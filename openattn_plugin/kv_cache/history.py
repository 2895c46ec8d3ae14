"""The token history: which tokens a cache holds, and which of them are padding. It owns the cache's length."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin.kv_cache.storage import capacity_for
from sparseattn_core.errors import InputError

UNKNOWN_TOKEN = -1  # For a token that came as an embedding, or outside `apply`. As in stock, any input matches it.


@dataclass(frozen=True)
class TokenHistory:
    """Each change gives a new history, and leaves this one true, so a failed step has nothing to undo.

    An append shares the buffers, which are (slots, capacity), and writes only past this history's length.
    """

    token_buffer: Tensor = field(default_factory=lambda: torch.empty(0, 0, dtype=torch.int64))
    mask_buffer: Tensor = field(default_factory=lambda: torch.empty(0, 0, dtype=torch.bool))
    length: int = 0  # Padding counts, since transformers gives a batch as one rectangle.
    num_padding: tuple[int, ...] = ()

    @classmethod
    def of(cls, token_ids: Tensor, valid_mask: Tensor | None) -> Self:
        return cls().appended(token_ids, valid_mask)

    @property
    def token_ids(self) -> Tensor:
        return self.token_buffer[:, : self.length]

    @property
    def valid_mask(self) -> Tensor:
        return self.mask_buffer[:, : self.length]

    @property
    def num_valid(self) -> tuple[int, ...]:
        return tuple(self.length - padding for padding in self.num_padding)

    def require_fit(self, token_ids: Tensor, mask: Tensor | None) -> None:
        """Raise unless these new tokens, and this mask of all the tokens, can follow the history."""
        batch_size, num_new = token_ids.shape
        if self.length and batch_size != len(self.num_padding):
            raise InputError(f"The cache holds {len(self.num_padding)} sequences, and the input has {batch_size}.")
        if mask is not None and mask.shape != (batch_size, self.length + num_new):
            raise InputError(
                f"attention_mask is {list(mask.shape)}, but must cover the {self.length} cached tokens and the "
                f"{num_new} new ones: {[batch_size, self.length + num_new]}."
            )

    def appended(self, token_ids: Tensor, new_mask: Tensor | None) -> Self:
        """With more tokens (slots, tokens). With no mask they are all valid, and nothing waits for the device."""
        start, end = self.length, self.length + token_ids.shape[1]
        tokens, mask, num_padding = self.token_buffer, self.mask_buffer, self.num_padding
        with torch.inference_mode(False):  # Or the buffers could not be written to outside that mode.
            if not start:
                tokens = token_ids.new_empty(len(token_ids), 0, dtype=torch.int64)
                mask, num_padding = tokens.bool(), (0,) * len(token_ids)
            if end > tokens.shape[1]:
                tokens, mask = (F.pad(buffer, (0, capacity_for(end) - buffer.shape[1])) for buffer in (tokens, mask))
        tokens[:, start:end] = token_ids
        mask[:, start:end].fill_(True) if new_mask is None else mask[:, start:end].copy_(new_mask)
        history = type(self)(tokens, mask, end, num_padding)
        return history if new_mask is None else history._recounted()

    def has_mask(self, mask: Tensor | None) -> bool:
        """Whether `mask` begins with this history's. As in stock, no mask hides nothing."""
        if mask is None or not self.length:
            return not any(self.num_padding)
        return torch.equal(mask[:, : self.length].to(self.mask_buffer), self.valid_mask)

    def with_mask(self, mask: Tensor | None) -> Self:
        return self.of(self.token_ids, None if mask is None else mask[:, : self.length])

    def truncated(self, length: int) -> Self:
        history = replace(self, length=length)
        return history._recounted() if any(self.num_padding) else history

    def select(self, slots: list[int]) -> Self:
        num_padding = tuple(self.num_padding[slot] for slot in slots)
        return type(self)(self.token_buffer[slots], self.mask_buffer[slots], self.length, num_padding)

    def shared_prefixes(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        """(input sequences, slots): how many first tokens, and their padding, each pair has in common."""
        length = min(self.length, token_ids.shape[1])
        held_ids, held_mask = self.token_ids[:, :length], self.valid_mask[:, :length]
        is_same = (token_ids[:, None, :length].to(held_ids) == held_ids) | (held_ids == UNKNOWN_TOKEN)
        is_same &= mask[:, None, :length].to(held_mask) == held_mask
        return is_same.cumprod(-1).sum(-1)

    def _recounted(self) -> Self:
        return replace(self, num_padding=tuple((~self.valid_mask).sum(-1).tolist()))
