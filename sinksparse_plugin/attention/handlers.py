"""What the processors of one transformer hand their calls to."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.selection.attention import GatherHeads


def exact_tokens(call: Call, projections: Projections) -> int:
    return projections.v.shape[1] - math.prod(call.grid)


class Heads(NamedTuple):
    """Those that a call's projections are of. Under context parallelism other processes have the rest."""

    local: slice = slice(None)
    gather: GatherHeads | None = None


class Handler(ABC):
    dense_layers: frozenset[int] = frozenset()

    def reason_for_dense(self, call: Call) -> str | None:
        """Asked once, as a transformer call begins."""
        return None

    @abstractmethod
    def note_dense(self, reason: str) -> None:
        """A layer is about to run through the stock processor alone."""


class Attender(Handler):
    """Takes the place of the stock attention."""

    @abstractmethod
    def attend(self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, heads: Heads) -> Tensor:
        """(batch, tokens, heads, head dim), in the model's order."""


class Watcher(Handler):
    """Sees the stock attention's inputs and its output, without gradients."""

    @abstractmethod
    def watch(
        self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, output: Tensor
    ) -> None: ...
