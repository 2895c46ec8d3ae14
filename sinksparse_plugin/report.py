"""What really ran."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """A call is one self-attention layer in one transformer call."""

    sparse_calls: int
    dense_calls: int
    dense_reasons: dict[str, int]
    density: float  # The mean over all calls, with exact tokens counted in. A dense call counts as 1.
    backend: str  # Of the sparse calls: "triton", "torch", "torch+triton", or "none" if there were none.
    backend_reasons: list[str]  # Why any of them took the PyTorch path.

    def __str__(self) -> str:
        calls = f"{self.sparse_calls} sparse and {self.dense_calls} dense calls"
        lines = [f"Sink-Sparse: {calls}, density {self.density:.3f}, back end {self.backend}"]
        lines += [f"  PyTorch path: {reason}" for reason in self.backend_reasons]
        lines += [f"  {count} dense: {reason}" for reason, count in self.dense_reasons.items()]
        return "\n".join(lines)


@dataclass
class Tally:
    sparse_calls: Counter[tuple[str, str | None]] = field(default_factory=Counter)  # By back end and its reason.
    sparse_density_sum: float = 0.0
    dense_calls: Counter[str] = field(default_factory=Counter)

    def report(self) -> Report:
        sparse, dense = self.sparse_calls.total(), self.dense_calls.total()
        return Report(
            sparse_calls=sparse,
            dense_calls=dense,
            dense_reasons=dict(self.dense_calls),
            density=(self.sparse_density_sum + dense) / (sparse + dense) if sparse else 1.0,
            backend="+".join(sorted({backend for backend, _ in self.sparse_calls})) or "none",
            backend_reasons=[reason for _, reason in self.sparse_calls if reason],
        )
