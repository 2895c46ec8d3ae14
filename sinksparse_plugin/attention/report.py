"""What really ran."""

from dataclasses import dataclass

from sparseattn_core.runs import CallReport, CallStats


@dataclass(frozen=True)
class Report(CallReport):
    density: float  # The mean over all calls, with exact tokens counted in. A dense call counts as 1.

    def __str__(self) -> str:
        return self.describe("Sink-Sparse", f"density {self.density:.3f}")


class Stats(CallStats):
    sparse_density_sum = 0.0

    def report(self) -> Report:
        counts = self.counts()
        sparse, dense = counts["sparse_calls"], counts["dense_calls"]
        return Report(**counts, density=(self.sparse_density_sum + dense) / (sparse + dense) if sparse else 1.0)
