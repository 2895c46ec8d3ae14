"""What an adapter provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparseattn_core.fingerprint import Fingerprint

Grid = tuple[int, int, int]  # Frames, rows and columns of tokens.


class Call(NamedTuple):
    """What a processor can't see of the transformer call that it is in."""

    grid: Grid
    noise_level: float  # From 1, pure noise, down to 0.


def format_grid(grid: Grid) -> str:
    return "×".join(map(str, grid))


class Adapter(ABC):
    """In every sparse layer the grid's tokens come first, in row order. Any tokens after them stay exact."""

    model_class: type
    attention_name: str  # Of the self-attention in a block.

    @abstractmethod
    def blocks(self, model: Any) -> list[Any]:
        """The transformer blocks whose self-attention sees the grid."""

    def layers(self, model: Any) -> list[Any]:
        return [getattr(block, self.attention_name) for block in self.blocks(model)]

    @abstractmethod
    def read_call(self, model: Any, arguments: dict[str, Any]) -> Call | str:
        """The call with these arguments to `forward`, or the reason why it must run dense."""

    @abstractmethod
    def project(self, attn: Any, hidden_states: Tensor, rotary: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values as they enter the softmax: (batch, tokens, heads, head size)."""

    @abstractmethod
    def gain(self, block: Any, arguments: dict[str, Any], output: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """How a small change d in the attention's `output` shows in the residual stream, relative to that stream.

        For the block's call with `arguments`, it gives a gate (batch, width) and weights (batch, tokens), in float32,
        such that the squared relative change at each of `tokens` is its weight times ‖gate·d‖².
        """

    @abstractmethod
    def stable_parameters(self, model: Any) -> Iterator[tuple[nn.Module, str]]:
        """Parameters that tell checkpoints apart, and that neither LoRAs nor quantisers change."""

    def fingerprint(self, model: Any) -> Fingerprint:
        layers = self.layers(model)
        architecture = {
            "class": self.model_class.__name__,
            "layers": len(layers),
            "heads": layers[0].heads,
            "width": layers[0].inner_dim,
        }
        return Fingerprint.of(architecture, self.stable_parameters(model))


def inverse_power(x: Tensor) -> Tensor:
    return 1 / x.square().sum(-1).clamp(min=1e-12)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Rotary position: multiply each pair of neighbouring coordinates, as a complex number, by its turn."""
    pairs = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, 2))
    return torch.view_as_real(torch.view_as_complex(pairs) * turns).flatten(-2).to(x.dtype)
