"""What really ran."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from openattn_plugin.cluster_index.searches import mean_shares
from openattn_plugin.cluster_index.usage import HeadShape, new_usage
from openattn_plugin.settings import Settings
from sparseattn_core.runs import CallReport, CallStats


@dataclass(frozen=True)
class Report(CallReport):
    """The shares are of what dense attention reads, and are 1 if there was no sparse call."""

    rows_read: float  # Exact tokens, and 1.5 for each cluster.
    bytes_read: float  # Everything that a step touches.
    bytes_read_in_16_bits: float  # The same, had the keys and values been 16 bits wide.
    replayed_steps: int  # Decode steps of the whole model, sparse or dense, that ran from a CUDA graph.
    eager_reasons: dict[str, int]  # The number of the other decode steps, for each reason.
    sparse_prefill_calls: int  # These are among neither the sparse calls, which decode, nor the dense ones.
    prefill_density: float  # The share of the causal blocks that those kept, or 1 if there were none.

    def __str__(self) -> str:
        lines = [self.describe("OpenAttention", f"tokens read {self.rows_read:.2%}, bytes read {self.bytes_read:.2%}")]
        if self.sparse_prefill_calls:
            lines.append(f"  {self.sparse_prefill_calls} sparse prefill calls, density {self.prefill_density:.3f}")
        if steps := self.replayed_steps + sum(self.eager_reasons.values()):
            lines.append(f"  {self.replayed_steps} of {steps} decode steps ran from CUDA graphs")
        lines += [f"  {count} eager: {reason}" for reason, count in self.eager_reasons.items()]
        return "\n".join(lines)


class Stats(CallStats):
    """What sparse calls read is summed on their device, and only fetched for a report."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._steps: Counter[str | None] = Counter()
        self.sparse_prefill_calls = self._causal_blocks = 0
        self._dropped_blocks: dict[torch.device, Tensor] = {}
        self._turns: Counter[str] = Counter()
        self._usage: dict[tuple[torch.device, int, HeadShape], Tensor] = {}

    def usage_for(self, q: Tensor, keys: Tensor) -> Tensor:
        """The tensor that sparse calls of these shapes add their usage to."""
        kind = q.device, len(q), HeadShape(q.shape[1] // keys.shape[1], keys.shape[3], keys.element_size())
        if kind not in self._usage:
            self._usage[kind] = new_usage(q)
        return self._usage[kind]

    def count_mask(self, mask: Tensor) -> None:
        """A sparse prefill's: (heads, the last rows, blocks), without each row's own block."""
        num_heads, num_rows, blocks = mask.shape
        earlier = num_heads * num_rows * (2 * blocks - num_rows - 1) // 2
        self._causal_blocks += earlier + num_heads * num_rows
        self._dropped_blocks[mask.device] = earlier - mask.sum() + self._dropped_blocks.get(mask.device, 0)

    def next_turn(self, kind: str) -> int:
        """0, 1, 2 and so on, for each kind of thing that is sampled."""
        self._turns[kind] += 1
        return self._turns[kind] - 1

    def count_decode_step(self, eager_reason: str | None) -> None:
        self._steps[eager_reason] += 1

    def report(self) -> Report:
        counts = self.counts()
        sparse_calls = counts["sparse_calls"]
        tokens = size = size_in_16_bits = 0.0 if sparse_calls else 1.0
        for (_, _, heads), usage in self._usage.items() if sparse_calls else ():
            token_share, byte_share = mean_shares(usage, sparse_calls, heads, self._settings)
            tokens, size = tokens + token_share, size + byte_share
            size_in_16_bits += mean_shares(usage, sparse_calls, heads._replace(element_bytes=2), self._settings)[1]
        return Report(
            **counts,
            rows_read=tokens,
            bytes_read=size,
            bytes_read_in_16_bits=size_in_16_bits,
            replayed_steps=self._steps[None],
            eager_reasons={reason: count for reason, count in self._steps.items() if reason},
            sparse_prefill_calls=self.sparse_prefill_calls,
            prefill_density=1 - sum(map(int, self._dropped_blocks.values())) / max(self._causal_blocks, 1),
        )
