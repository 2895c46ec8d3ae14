"""What the processors of one transformer hand their calls to."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from sinksparse_plugin.attention.break_even import SizeRule
from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.selection.attention import GatherHeads


def exact_tokens(call: Call, projections: Projections) -> int:
    """Those that follow the grid, such as Z-Image's caption."""
    return projections.v.shape[1] - math.prod(call.grid) if call.grid else 0


class Heads(NamedTuple):
    """Those that a call's projections are of. Under context parallelism other processes have the rest."""

    local: slice = slice(None)
    gather: GatherHeads | None = None
    total: int | None = None  # Over all the processes.


class Handler(ABC):
    dense_layers: frozenset[int] = frozenset()
    needs_noise_level = True  # Reading it waits for the device.
    size_rule: SizeRule | None = None  # Which layers are too small for the handler to be asked.

    def reason_for_dense(self, call: Call) -> str | None:
        """Asked once, as a transformer call begins."""
        return None if call.grid else call.gridless_reason

    @abstractmethod
    def note_dense(self, reason: str) -> None:
        """A layer is about to run through the stock processor alone."""


class Attender(Handler):
    """Takes the place of the stock attention."""

    @abstractmethod
    def attend(
        self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, heads: Heads
    ) -> Tensor | str:
        """(batch, queries, heads, head dim) in the model's order, or why the layer must be dense after all."""


class Watcher(Handler):
    """Sees the stock attention's inputs and its output, without gradients."""

    @abstractmethod
    def watch(
        self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, output: Tensor
    ) -> None: ...
