"""What really ran."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sinksparse_plugin.selection.sampling import spread_positions
from sparseattn_core.block_sparse.blocks import valid_tokens
from sparseattn_core.dense import without_cudnn
from sparseattn_core.runs import CallReport, CallStats

_ERROR_PERIOD = 13  # In sparse calls. It divides no model's number of layers, so each layer has its turn.
_ERROR_QUERIES = 16


@dataclass(frozen=True)
class Report(CallReport):
    density: float  # The mean over all calls, with exact tokens counted in. A dense call counts as 1.
    selected_calls: int  # The sparse calls whose blocks were selected at run time, and not taken from masks.
    eight_bit_calls: int  # The sparse calls that multiplied in 8 bits.

    def __str__(self) -> str:
        text = self.describe("Sink-Sparse", f"density {self.density:.3f}")
        text += f"\n  {self.selected_calls} sparse: blocks were selected at run time" * bool(self.selected_calls)
        return text + f"\n  {self.eight_bit_calls} sparse: products were in 8 bits" * bool(self.eight_bit_calls)


class Check(NamedTuple):
    queries: Tensor
    dense: Tensor  # Their outputs.


class Stats(CallStats):
    def __init__(self) -> None:
        super().__init__()
        self.sparse_density_sum, self.selected_calls, self.eight_bit_calls = 0.0, 0, 0
        self._outputs = 0

    @torch.no_grad()
    def start_check(
        self, q: Tensor, k: Tensor, v: Tensor, exact_tokens: int, key_mask: Tensor | None, order: Tensor | None = None
    ) -> Check | None:
        """Before the sparse attention, which may overwrite `q`, `k` and `v`. They are in `order`."""
        self._outputs += 1
        if self._outputs % _ERROR_PERIOD != 1:
            return None
        queries = spread_positions(_ERROR_QUERIES, q.shape[2] - exact_tokens, q.device)  # A caption may be padded.
        mask = None if key_mask is None else valid_tokens(k, key_mask)[:, None, None]
        with without_cudnn():
            dense = F.scaled_dot_product_attention(q[:, :, queries], k, v, mask).transpose(1, 2)
        return Check(queries if order is None else order[queries], dense)

    def finish_check(self, check: Check | None, out: Tensor) -> None:
        """`out` is (batch, tokens, heads, head dim), in the model's order."""
        if check is not None:
            self.count_error(out.detach()[:, check.queries], check.dense)

    def report(self) -> Report:
        counts = self.counts()
        sparse, dense = counts["sparse_calls"], counts["dense_calls"]
        return Report(
            **counts,
            density=(self.sparse_density_sum + dense) / (sparse + dense) if sparse else 1.0,
            selected_calls=self.selected_calls,
            eight_bit_calls=self.eight_bit_calls,
        )
