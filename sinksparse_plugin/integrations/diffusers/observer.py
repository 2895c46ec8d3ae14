"""The part of observing that needs diffusers' transformer blocks."""

import inspect
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from sinksparse_plugin.calibration.observer import Observer
from sinksparse_plugin.integrations.diffusers.adapters.base import Adapter, project_out
from sinksparse_plugin.settings import Settings
from sparseattn_core.backends import Backend

_PROBE = 64.0  # Large enough that a bias costs the output projection's weights no precision.


class BlockObserver(Observer):
    def __init__(self, name: str, model: Any, adapter: Adapter, settings: Settings, backend: Backend) -> None:
        self._adapter, self._blocks = adapter, adapter.blocks(model)
        self._block_arguments: dict[str, Any] | None = None
        super().__init__(name, len(self._blocks), settings, backend)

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

    def _outlet(self, layer: int, v: Tensor, output: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        assert self._block_arguments is not None
        block, width = self._blocks[layer], v.shape[1] * v.shape[3]
        gate, weights = self._adapter.gain(block, self._block_arguments, output, tokens)
        probes = _PROBE * torch.eye(width + 1, width, device=v.device, dtype=v.dtype)
        answers = project_out(getattr(block, self._adapter.attention_name), probes[None])[0].float()
        return ((answers[:-1] - answers[-1]) / _PROBE * gate[:, None]).unflatten(1, (v.shape[1], -1)), weights
