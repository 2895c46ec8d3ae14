"""Scoring the blocks of one transformer's dense calls."""

import inspect
from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from sinksparse_plugin.adapters.base import Adapter, Call, Grid
from sinksparse_plugin.handlers import Watcher, exact_tokens, project_out
from sinksparse_plugin.ops.error import block_error, sample_queries
from sinksparse_plugin.ops.mass import block_mass
from sinksparse_plugin.ops.projections import Projections
from sinksparse_plugin.settings import Settings
from sinksparse_plugin.statistics import Statistics
from sparseattn_core.backends import Backend
from sparseattn_core.errors import InputError

_PROBE = 64.0  # Large enough that a bias costs the output projection's weights no precision.


class Observer(Watcher):
    def __init__(self, name: str, model: Any, adapter: Adapter, settings: Settings, backend: Backend) -> None:
        self.name = name
        self.by_grid: dict[Grid, Statistics] = {}
        self.skipped: Counter[str] = Counter()
        self._adapter, self._blocks = adapter, adapter.blocks(model)
        self._settings, self._backend = settings, backend
        self._block_arguments: dict[str, Any] | None = None
        self.sample_from(0)

    def sample_from(self, turn: int) -> None:
        """Each of a layer's calls samples other queries, by its turn."""
        self._turns = [turn] * len(self._blocks)

    def watch_blocks(self, hooks: ExitStack) -> None:
        """An error is measured on the residual stream, which only the block round the attention sees."""
        if self._settings.score != "error":
            return
        for block in self._blocks:
            hooks.enter_context(block.register_forward_pre_hook(self._enter_block, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(self._leave_block, always_call=True))

    def _enter_block(self, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._block_arguments = inspect.signature(type(block).forward).bind(block, *args, **kwargs).arguments

    def _leave_block(self, *call: Any) -> None:
        self._block_arguments = None

    def statistics_at(self, grid: Grid) -> Statistics:
        return self.by_grid.setdefault(grid, Statistics(len(self._blocks), len(self._settings.phase_weights)))

    def note_dense(self, reason: str) -> None:
        self.skipped[reason] += 1

    def watch(self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, output: Tensor) -> None:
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

    def _outlet(self, layer: int, v: Tensor, output: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """What carries each head's output into the residual stream, and weights that make it relative to that."""
        assert self._block_arguments is not None
        block, width = self._blocks[layer], v.shape[1] * v.shape[3]
        gate, weights = self._adapter.gain(block, self._block_arguments, output, tokens)
        probes = _PROBE * torch.eye(width + 1, width, device=v.device, dtype=v.dtype)
        answers = project_out(getattr(block, self._adapter.attention_name), probes[None])[0].float()
        return ((answers[:-1] - answers[-1]) / _PROBE * gate[:, None]).unflatten(1, (v.shape[1], -1)), weights
