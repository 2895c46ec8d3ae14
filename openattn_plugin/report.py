"""What really ran."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from openattn_plugin.ops.searches import mean_shares
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.usage import Heads, new_usage


@dataclass(frozen=True)
class Report:
    """A call is one layer in one step. The shares are of what dense attention reads, and are 1 with no sparse call."""

    sparse_calls: int
    dense_calls: int
    dense_reasons: dict[str, int]
    rows_read: float  # Exact rows, and 1.5 for each cluster.
    bytes_read: float  # Everything that a step touches.
    bytes_read_in_16_bits: float  # The same, had the keys and values been 16 bits wide.
    backend: str  # Of the sparse calls: "triton", "torch", "torch+triton", or "none" if there were none.
    backend_reasons: list[str]  # Why any of them took the PyTorch path.
    replayed_steps: int  # Decode steps of the whole model, sparse or dense, that ran from a CUDA graph.
    eager_reasons: dict[str, int]  # The number of the others, for each reason.

    def __str__(self) -> str:
        calls = f"{self.sparse_calls} sparse and {self.dense_calls} dense calls"
        shares = f"rows read {self.rows_read:.2%}, bytes read {self.bytes_read:.2%}"
        lines = [f"OpenAttention: {calls}, {shares}, back end {self.backend}"]
        lines += [f"  PyTorch path: {reason}" for reason in self.backend_reasons]
        lines += [f"  {count} dense: {reason}" for reason, count in self.dense_reasons.items()]
        if steps := self.replayed_steps + sum(self.eager_reasons.values()):
            lines.append(f"  {self.replayed_steps} of {steps} decode steps ran from CUDA graphs")
        lines += [f"  {count} eager: {reason}" for reason, count in self.eager_reasons.items()]
        return "\n".join(lines)


class Tally:
    """What sparse calls read is summed on their device, and only fetched for a report."""

    def __init__(self, settings: Settings) -> None:
        self.dense_calls: Counter[str] = Counter()
        self._settings = settings
        self._backends: set[tuple[str, str | None]] = set()
        self._sparse_calls = self._replayed_steps = 0
        self._eager_reasons: Counter[str] = Counter()
        self._usage: dict[tuple[torch.device, int, Heads], Tensor] = {}

    def usage_for(self, q: Tensor, keys: Tensor) -> Tensor:
        """The tensor that sparse calls of these shapes add their usage to."""
        kind = q.device, len(q), Heads(q.shape[1] // keys.shape[1], keys.shape[3], keys.element_size())
        if kind not in self._usage:
            self._usage[kind] = new_usage(q)
        return self._usage[kind]

    def count_sparse(self, calls: int, backend: str, reason: str | None) -> None:
        self._sparse_calls += calls
        self._backends.add((backend, reason))

    def count_step(self, eager_reason: str | None) -> None:
        if eager_reason is None:
            self._replayed_steps += 1
        else:
            self._eager_reasons[eager_reason] += 1

    def report(self) -> Report:
        sparse = self._sparse_calls
        rows = size = size_in_16_bits = 0.0 if sparse else 1.0
        for kind, usage in self._usage.items() if sparse else ():
            own_rows, own_size = mean_shares(usage, sparse, kind[2], self._settings)
            rows, size = rows + own_rows, size + own_size
            size_in_16_bits += mean_shares(usage, sparse, kind[2]._replace(element_bytes=2), self._settings)[1]
        return Report(
            sparse_calls=sparse,
            dense_calls=self.dense_calls.total(),
            dense_reasons=dict(self.dense_calls),
            rows_read=rows,
            bytes_read=size,
            bytes_read_in_16_bits=size_in_16_bits,
            backend="+".join(sorted({backend for backend, _ in self._backends})) or "none",
            backend_reasons=sorted(reason for _, reason in self._backends if reason),
            replayed_steps=self._replayed_steps,
            eager_reasons=dict(self._eager_reasons),
        )
