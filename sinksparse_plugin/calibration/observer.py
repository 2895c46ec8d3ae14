"""Scoring the blocks of one transformer's dense calls."""

from abc import abstractmethod
from collections import Counter

from torch import Tensor

from sinksparse_plugin.attention.call import Call, Grid
from sinksparse_plugin.attention.handlers import Watcher, exact_tokens
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.calibration.error import block_error, sample_queries
from sinksparse_plugin.calibration.mass import block_mass
from sinksparse_plugin.calibration.statistics import Statistics
from sinksparse_plugin.settings import Settings
from sparseattn_core.backends import Backend
from sparseattn_core.errors import InputError


class Observer(Watcher):
    def __init__(self, name: str, num_layers: int, settings: Settings, backend: Backend) -> None:
        self.name = name
        self.by_grid: dict[Grid, Statistics] = {}
        self.skipped: Counter[str] = Counter()
        self._num_layers, self._settings, self._backend = num_layers, settings, backend
        self.sample_from(0)

    def sample_from(self, turn: int) -> None:
        """Each of a layer's calls samples other queries, by its turn."""
        self._turns = [turn] * self._num_layers

    def statistics_at(self, grid: Grid) -> Statistics:
        return self.by_grid.setdefault(grid, Statistics(self._num_layers, len(self._settings.phase_weights)))

    def note_dense(self, reason: str) -> None:
        self.skipped[reason] += 1

    def watch(self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, output: Tensor) -> None:
        assert call.grid
        assert call.noise_level is not None
        settings, statistics, exact = self._settings, self.statistics_at(call.grid), exact_tokens(call, projections)
        q, k, v = projections.prepared(order := settings.token_order(call.grid, output))
        if settings.score == "mass":
            scores = block_mass(q, k, settings.block_size, exact_tokens=exact, key_mask=key_mask, backend=self._backend)
        else:
            turn, self._turns[layer] = self._turns[layer], self._turns[layer] + 1
            samples, shares = sample_queries(q.shape[2] - exact, settings.block_size, turn, q.device)
            outlet, weights = self._outlet(layer, v, output, samples if order is None else order[samples])
            options = settings, exact, key_mask, self._backend
            scores = block_error(q[:, :, samples], k, v, weights * shares, outlet, *options)
        scores = scores.sum(0)
        if not scores.isfinite().all():
            raise InputError(
                f"Self-attention layer {layer} of {self.name} has NaN or infinite activations. "
                "Calibrate in bfloat16 or float32, on a model whose dense output is sound."
            )
        statistics.add(call.noise_level, layer, scores)

    @abstractmethod
    def _outlet(self, layer: int, v: Tensor, output: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """What carries each head's output into the residual stream, and weights that make it relative to that."""
