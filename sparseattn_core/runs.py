"""What both plugins' `apply` returns, and the count of calls that their reports share."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from torch import Tensor


@dataclass(frozen=True)
class CallReport:
    """A call is one attention layer in one forward pass."""

    sparse_calls: int
    dense_calls: int
    dense_reasons: dict[str, int]
    backend: str  # Of the sparse calls: "triton", "torch", "torch+triton", or "none" if there were none.
    backend_reasons: list[str]  # Why any of them took the PyTorch path.
    error: float  # Of the attention's output against dense, on a sample of the sparse calls. 0 with none.

    def describe(self, method: str, figures: str) -> str:
        calls = f"{self.sparse_calls} sparse and {self.dense_calls} dense calls"
        lines = [f"{method}: {calls}, {figures}, error {self.error:.3f}, back end {self.backend}"]
        lines += [f"  PyTorch path: {reason}" for reason in self.backend_reasons]
        lines += [f"  {count} dense: {reason}" for reason, count in self.dense_reasons.items()]
        return "\n".join(lines)


class CallStats:
    """Errors are summed on their device, and only fetched for a report."""

    def __init__(self) -> None:
        self._sparse: Counter[tuple[str, str | None]] = Counter()
        self._dense: Counter[str] = Counter()
        self._error_sums: dict[Any, Tensor] = {}
        self._num_errors = 0

    def count_error(self, out: Tensor, dense: Tensor) -> None:
        dense = dense.detach().float()
        error = (out.detach() - dense).norm() / dense.norm().clamp(min=1e-30)
        self._error_sums[out.device] = error + self._error_sums.get(out.device, 0)
        self._num_errors += 1

    def count_sparse(self, backend: str, backend_reason: str | None, calls: int = 1) -> None:
        if calls:
            self._sparse[backend, backend_reason] += calls

    def note_backend(self, backend: str, backend_reason: str | None) -> None:
        """Of sparse work that is counted elsewhere."""
        self._sparse[backend, backend_reason] += 0

    def count_dense(self, reason: str, calls: int = 1) -> None:
        if calls:
            self._dense[reason] += calls

    def has_dense(self, reason: str) -> bool:
        return reason in self._dense

    def counts(self) -> dict[str, Any]:
        """The fields of a `CallReport`."""
        return {
            "sparse_calls": self._sparse.total(),
            "dense_calls": self._dense.total(),
            "dense_reasons": dict(self._dense),
            "backend": "+".join(sorted({backend for backend, _ in self._sparse})) or "none",
            "backend_reasons": sorted(reason for _, reason in self._sparse if reason),
            "error": sum(map(float, self._error_sums.values())) / max(self._num_errors, 1),
        }


ReportT = TypeVar("ReportT", bound=CallReport)


class Run(Generic[ReportT]):
    """Sparse attention that is switched on until `remove()`, or the end of a `with` block."""

    def __init__(self, report: Callable[[], ReportT], undo: Callable[[], None]) -> None:
        self._report, self._undo = report, undo

    def report(self) -> ReportT:
        """What has run so far."""
        return self._report()

    def remove(self) -> None:
        undo, self._undo = self._undo, lambda: None
        undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
