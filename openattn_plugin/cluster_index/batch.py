"""What every layer's index needs to know of the sequences in one decode step."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from openattn_plugin.cluster_index.layout import Layout
from openattn_plugin.cluster_index.per_sequence import PerSequence
from openattn_plugin.settings import Settings
from sparseattn_core.backends import Backend


@dataclass
class DecodeBatch(PerSequence):
    """The tensors and tuples are by slot. A length counts padding, and the step's new token."""

    seq_lens: Tensor  # int32. The kernels read these, so that a CUDA graph can replay a step at any length.
    valid_mask: Tensor  # bool (slots, at least the longest length): false on padding.
    host_lens: tuple[int, ...]  # The same lengths, for what the host decides.
    num_valid: tuple[int, ...]
    layouts: tuple[Layout, ...]
    settings: Settings
    backend: Backend
    least_weight: float  # The two-level search reads no token that has less of every query's weight.

    @classmethod
    def of(
        cls,
        valid_mask: Tensor,
        seq_len: int,
        num_valid: tuple[int, ...],
        layouts: tuple[Layout, ...],
        settings: Settings,
        backend: Backend,
        least_weight: float = 0.0,
    ) -> Self:
        """For sequences that are padded to one length."""
        with torch.inference_mode(False):
            seq_lens = valid_mask.new_full((len(layouts),), seq_len, dtype=torch.int32)
        return cls(seq_lens, valid_mask, (seq_len,) * len(layouts), num_valid, layouts, settings, backend, least_weight)

    def to(self, device: torch.device) -> Self:
        """For a layer on another device than the first."""
        if self.seq_lens.device == device:
            return self
        return replace(self, seq_lens=self.seq_lens.to(device), valid_mask=self.valid_mask.to(device))

    def valid_positions(self, slot: int, skipped_last: int = 0) -> Tensor:
        end = max(self.host_lens[slot] - skipped_last, 0)
        if self.num_valid[slot] == self.host_lens[slot]:  # Searching the mask would wait for the device.
            return torch.arange(end, device=self.valid_mask.device)
        return self.valid_mask[slot, :end].nonzero()[:, 0]
