"""Scoring the blocks of one transformer's dense calls."""

import inspect
from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from sinksparse_plugin.adapters.base import Adapter, Grid
from sinksparse_plugin.ops.error import block_error, sample_queries
from sinksparse_plugin.ops.mass import block_mass
from sinksparse_plugin.processors import Handler, LayerInput
from sinksparse_plugin.settings import Settings
from sinksparse_plugin.statistics import Statistics
from sparseattn_core.backends import Backend
from sparseattn_core.errors import InputError

_PROBE = 64.0  # Large enough that a bias costs the output projection's weights no precision.


class Observer(Handler):
    def __init__(self, name: str, model: Any, adapter: Adapter, settings: Settings, backend: Backend) -> None:
        self.name = name
        self.by_grid: dict[Grid, Statistics] = {}
        self.skipped: Counter[str] = Counter()
        self._adapter, self._blocks = adapter, adapter.blocks(model)
        self._settings, self._backend = settings, backend
        self._block_arguments: dict[str, Any] | None = None

    def watch_blocks(self, hooks: ExitStack) -> None:
        """An error is measured on the residual stream, which only the block round the attention sees."""
        if self._settings.score != "error":
            return
        for block in self._blocks:
            hooks.enter_context(block.register_forward_pre_hook(self._enter_block, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(self._leave_block, always_call=True))

    @torch.compiler.disable
    def _enter_block(self, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._block_arguments = inspect.signature(type(block).forward).bind(block, *args, **kwargs).arguments

    @torch.compiler.disable
    def _leave_block(self, *call: Any) -> None:
        self._block_arguments = None

    def statistics_at(self, grid: Grid) -> Statistics:
        return self.by_grid.setdefault(grid, Statistics(len(self._blocks), len(self._settings.phase_weights)))

    def note_dense(self, reason: str) -> None:
        self.skipped[reason] += 1

    def attend(self, layer: int, inputs: LayerInput) -> Tensor:
        output, (grid, noise_level) = inputs.run_stock(), inputs.call
        statistics = self.statistics_at(grid)
        with torch.no_grad():
            if self._settings.score == "mass":
                q, k, _ = inputs.project(self._settings)
                options: dict[str, Any] = {"exact_tokens": inputs.exact_tokens, "key_mask": inputs.key_mask}
                scores = block_mass(q, k, self._settings.block_size, **options, backend=self._backend).sum(0)
            else:
                turn = sum(band.calls[layer] for band in statistics.bands)
                scores = self._errors(layer, inputs, output, turn).sum(0)
        if not scores.isfinite().all():
            raise InputError(
                f"Self-attention layer {layer} of {self.name} has NaN or infinite activations. "
                "Calibrate in bfloat16 or float32, on a model whose dense output is sound."
            )
        statistics.add(noise_level, layer, scores)
        return output

    def _errors(self, layer: int, inputs: LayerInput, output: Tensor, turn: int) -> Tensor:
        """Where the layer's output enters the residual stream, relative to that stream, so that layers compare."""
        assert self._block_arguments is not None
        q, k, v = inputs.project(self._settings)
        samples, shares = sample_queries(q.shape[2] - inputs.exact_tokens, self._settings.block_size, turn, q.device)
        tokens = samples if (order := inputs.order(self._settings)) is None else order[samples]
        gate, weights = self._adapter.gain(self._blocks[layer], self._block_arguments, output, tokens)
        width = q.shape[1] * q.shape[3]
        probes = inputs.project_out(_PROBE * torch.eye(width + 1, width, device=v.device, dtype=v.dtype)[None])[
            0
        ].float()
        outlet = ((probes[:-1] - probes[-1]) / _PROBE * gate[:, None]).unflatten(1, (q.shape[1], -1))
        options = self._settings, inputs.exact_tokens, inputs.key_mask, self._backend
        return block_error(q[:, :, samples], k, v, weights * shares, outlet, *options)
