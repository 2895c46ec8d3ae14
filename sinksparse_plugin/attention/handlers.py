"""What the processors of one transformer hand their calls to."""

import math
from abc import ABC, abstractmethod

from torch import Tensor

from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.attention.projections import Projections


def exact_tokens(call: Call, projections: Projections) -> int:
    return projections.v.shape[1] - math.prod(call.grid)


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
    def attend(self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, heads: slice) -> Tensor:
        """(batch, tokens, heads, head dim), in the model's order. The projections are of these of its `heads`."""


class Watcher(Handler):
    """Sees the stock attention's inputs and its output, without gradients."""

    pause: str | None = None  # Why it sees nothing for now.
    failures: list[Exception] | None = None  # If this is a list, an error in `watch` goes there, and the call goes on.

    def reason_for_dense(self, call: Call) -> str | None:
        return self.pause

    @abstractmethod
    def watch(
        self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, output: Tensor
    ) -> None: ...
