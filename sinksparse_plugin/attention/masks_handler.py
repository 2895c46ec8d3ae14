"""Running a transformer's layers with calibrated masks."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from sinksparse_plugin.attention.call import Call, Grid, format_grid
from sinksparse_plugin.attention.handlers import Heads
from sinksparse_plugin.attention.layer import attend_projections
from sinksparse_plugin.attention.options import Options
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.attention.report import Stats
from sinksparse_plugin.attention.selecting_handler import SelectingHandler
from sinksparse_plugin.masks.calibrated import Masks
from sinksparse_plugin.selection.attention import can_select_with, selection_pattern
from sinksparse_plugin.settings import Settings
from sparseattn_core.block_sparse.block_mask import BlockMask


class MasksHandler(SelectingHandler):
    """Under the default preset, a call that the masks don't cover has its blocks selected at their density."""

    def __init__(
        self,
        transformer: str,
        num_layers: int,
        masks: Masks,
        options: Options,
        stats: Stats,
        reason_for_dense_step: Callable[[float | None], str | None],
    ) -> None:
        super().__init__(num_layers, options, stats, reason_for_dense_step)
        self.needs_noise_level, self.size_rule = True, None
        self._masks, self._density = masks, masks.density
        self._settings = Settings.parse(masks.settings.model_dump() | options.rounding(), "Settings")
        block_size = self._settings.block_size
        self._can_select = self._settings.preset == "default" and can_select_with(block_size)
        rounding = self._settings.precision, self._settings.int8_qk
        self._pattern = selection_pattern(block_size, *rounding) if self._can_select else self._settings
        self._set_of_grid: dict[Grid | None, int] = {
            s.grid: n for n, s in enumerate(masks.header.sets) if s.transformer == transformer
        }
        self._on_device: dict[tuple[int, int, int, int | None], BlockMask] = {}

    def reason_for_dense(self, call: Call) -> str | None:
        if (asked := self._reason_for_dense_step(call.noise_level)) or self._phase(call) is not None:
            return asked
        return self._reason_not_to_select(call)

    def _reason_not_to_select(self, call: Call) -> str | None:
        """For a call that the masks don't cover."""
        if self._can_select:
            return "the density is 1" if self._density == 1 else None
        if call.grid is None:
            return call.gridless_reason
        if call.grid in self._set_of_grid:
            return "there are no masks for this noise level"
        known = (
            ", ".join(format_grid(grid) for grid in self._set_of_grid if grid) or "another transformer of the pipeline"
        )
        reason = f"the token grid is {format_grid(call.grid)}, and the masks are for {known}"
        if not self._stats.has_dense(reason):
            command = "`sinksparse calibrate --add` with this size as --height, --width and --frames"
            warnings.warn(f"Sink-Sparse runs dense: {reason}. Make masks for it by {command}.", stacklevel=1)
        return reason

    def attend(
        self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, heads: Heads
    ) -> Tensor | str:
        if (phase := self._phase(call)) is None or call.grid is None:
            return self._reason_not_to_select(call) or self._select(call, projections, key_mask, heads, self._density)
        mask_set, settings, v = self._set_of_grid[call.grid], self._settings, projections.v
        density = self._masks.layer_densities[mask_set][phase][layer]
        backend, exact, key_mask = self._begin_sparse(call, projections, key_mask, density)
        mask, order = self._mask(mask_set, phase, layer, heads.local, v.device), settings.token_order(call.grid, v)
        pattern = self._choose_precision(settings, v, backend, self._masks.header.provenance.density or self._density)
        return attend_projections(
            projections, order, mask, pattern, exact, key_mask, backend, settings.correction, self._stats
        )

    def _phase(self, call: Call) -> int | None:
        if call.grid not in self._set_of_grid or call.noise_level is None:
            return None
        return self._masks.header.sets[self._set_of_grid[call.grid]].phase_at(call.noise_level)

    def _mask(self, mask_set: int, phase: int, layer: int, heads: slice, device: torch.device) -> BlockMask:
        """A layer's masks follow its activations, wherever offloading or `.to()` has put them."""
        key = mask_set, phase, layer, heads.stop
        if key not in self._on_device or self._on_device[key].bits.device != device:
            self._on_device[key] = BlockMask(self._masks.bits[mask_set][phase, layer, None, heads].to(device))
        return self._on_device[key]
