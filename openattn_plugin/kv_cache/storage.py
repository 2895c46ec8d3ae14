"""Where one layer's keys and values live. A storage has no length: the token history says which tokens are in use."""

from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from openattn_plugin.kernels.constants import TOKEN_TILE
from openattn_plugin.kernels.kv_view import KVView


def capacity_for(num_tokens: int) -> int:
    """An eighth more, and at least 512 more, so that growing costs each token a constant time."""
    return -(-(num_tokens + max(num_tokens // 8, 512)) // TOKEN_TILE) * TOKEN_TILE


class Storage(ABC):
    """Keys and values go in and come out as (slots, KV heads, tokens, head dim)."""

    view: KVView  # What the cluster index and the kernels read. It is replaced whole when the memory moves.

    @abstractmethod
    def reserve(self, num_used: int, num_needed: int) -> None:
        """Make room for `num_needed` tokens in each slot, and keep the first `num_used`."""

    @abstractmethod
    def write(self, start: int, keys: Tensor, values: Tensor) -> None:
        """There must be room."""

    @abstractmethod
    def read(self, start: int, end: int) -> tuple[Tensor, Tensor]:
        """The result may share the storage's memory."""

    @abstractmethod
    def select(self, slots: list[int]) -> Self:
        """Another storage, which has these slots in this order. This one is not changed."""


class ContiguousStorage(Storage):
    """Each slot's tokens in position order, with room to grow."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.view = KVView(keys, values)

    @classmethod
    def empty_like(cls, keys: Tensor) -> Self:
        nothing = keys.new_empty(*keys.shape[:2], 0, keys.shape[3])
        return cls(nothing, nothing)

    def reserve(self, num_used: int, num_needed: int) -> None:
        num_slots, num_kv_heads, capacity, head_dim = self.view.shape
        if num_needed > capacity:
            shape = num_slots, num_kv_heads, capacity_for(num_needed), head_dim
            with torch.inference_mode(False):  # Or it could not be written to outside that mode.
                grown = ContiguousStorage(self.view.keys.new_empty(shape), self.view.keys.new_empty(shape))
            grown.write(0, *self.read(0, num_used))
            self.view = grown.view

    def write(self, start: int, keys: Tensor, values: Tensor) -> None:
        end = start + keys.shape[2]
        self.view.keys[:, :, start:end], self.view.values[:, :, start:end] = keys, values

    def read(self, start: int, end: int) -> tuple[Tensor, Tensor]:
        return self.view.keys[:, :, start:end], self.view.values[:, :, start:end]

    def select(self, slots: list[int]) -> Self:
        return type(self)(self.view.keys[slots], self.view.values[slots])
