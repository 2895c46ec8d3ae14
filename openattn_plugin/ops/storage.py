"""Keys and values, held once, in position order, with room to grow."""

import torch
from torch import Tensor

from openattn_plugin.kernels.constants import ROW_TILE


def capacity_for(rows: int) -> int:
    """An eighth more, and at least 512 more, so that copying costs a token a constant share."""
    return -(-(rows + max(rows // 8, 512)) // ROW_TILE) * ROW_TILE


class Storage:
    """`keys` and `values` are (batch, KV heads, capacity, head size), and their first `length` rows are in use.

    The kernels read `device_length`, so that a step in a CUDA graph is right each time that it is replayed.
    """

    def __init__(self, like: Tensor) -> None:
        self.keys = self.values = like.new_empty(*like.shape[:2], 0, like.shape[3])
        self.length = 0
        with torch.inference_mode(False):
            self.device_length = like.new_zeros(1, dtype=torch.int64)

    @property
    def capacity(self) -> int:
        return self.keys.shape[2]

    def in_use(self) -> tuple[Tensor, Tensor]:
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]

    def reserve(self, rows: int) -> None:
        if rows > self.capacity:
            self.keys = self._grown(self.keys, capacity_for(rows))
            self.values = self._grown(self.values, capacity_for(rows))

    def append(self, keys: Tensor, values: Tensor) -> None:
        end = self.length + keys.shape[2]
        self.reserve(end)
        if keys.shape[2] == 1 and not (keys.requires_grad or values.requires_grad):
            self.append_on_device(keys, values)
        else:
            self.keys[:, :, self.length : end], self.values[:, :, self.length : end] = keys, values
            self.device_length += keys.shape[2]
        self.length = end

    def append_on_device(self, keys: Tensor, values: Tensor) -> None:
        """One row, for which there must be room. `length` stays as it is."""
        for stored, new in ((self.keys, keys), (self.values, values)):
            stored.index_copy_(2, self.device_length, new.to(stored.dtype))
        self.device_length += 1

    def resize(self, length: int) -> None:
        """Rows past the length keep their values until others are appended."""
        self.length = length
        self.device_length.fill_(length)

    def select(self, sequences: Tensor) -> None:
        sequences = sequences.to(self.keys.device)
        self.keys, self.values = self.keys[sequences], self.values[sequences]

    def _grown(self, stored: Tensor, capacity: int) -> Tensor:
        with torch.inference_mode(False):  # Or it could not be appended to outside that mode.
            grown = stored.new_empty(*stored.shape[:2], capacity, stored.shape[3])
        grown[:, :, : self.length] = stored[:, :, : self.length]
        return grown
