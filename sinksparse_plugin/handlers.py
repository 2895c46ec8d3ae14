"""What the processors of one transformer hand their calls to."""

import math
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from sinksparse_plugin.adapters.base import Call
from sinksparse_plugin.ops.projections import Projections


def exact_tokens(call: Call, projections: Projections) -> int:
    return projections.v.shape[1] - math.prod(call.grid)


def project_out(attn: Any, x: Tensor) -> Tensor:
    for module in attn.to_out:
        x = module(x)
    return x


class Handler(ABC):
    def reason_for_dense(self, call: Call) -> str | None:
        """Asked once, as a transformer call begins."""
        return None

    @abstractmethod
    def note_dense(self, reason: str) -> None:
        """A layer is about to run through the stock processor alone."""


class Attender(Handler):
    """Takes the place of the stock attention."""

    @abstractmethod
    def attend(self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None) -> Tensor:
        """(batch, tokens, heads, head size), in the model's order."""


class Watcher(Handler):
    """Sees the stock attention's inputs and its output, without gradients."""

    @abstractmethod
    def watch(
        self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, output: Tensor
    ) -> None: ...
