"""How far masks move the attention's output, measured beside a dense generation."""

from typing import Any

from torch import Tensor

from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.attention.handlers import Watcher
from sinksparse_plugin.attention.options import Options
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.attention.report import Stats
from sinksparse_plugin.integrations.diffusers.adapters import adapted_transformers
from sinksparse_plugin.integrations.diffusers.adapters.base import project_out
from sinksparse_plugin.integrations.diffusers.inference import sparse_handlers
from sinksparse_plugin.masks.calibrated import Masks


class Checker(Watcher):
    """It adds each call's relative error to `errors`, which a pipeline's transformers share."""

    def __init__(self, pipe: Any, transformer: str, masks: Masks, options: Options, errors: list[float]) -> None:
        model, adapter = adapted_transformers(pipe)[transformer]
        self._layers, self._errors = adapter.layers(model), errors
        self._sparse = sparse_handlers(pipe, masks, options, Stats())(transformer)

    def reason_for_dense(self, call: Call) -> str | None:
        return self.pause or self._sparse.reason_for_dense(call)

    def note_dense(self, reason: str) -> None:
        pass

    def watch(self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, output: Tensor) -> None:
        sparse = self._sparse.attend(layer, call, projections, key_mask, slice(None))
        found, expected = project_out(self._layers[layer], sparse.flatten(2)).float(), output.float()
        self._errors.append(((found - expected).norm() / expected.norm().clamp(min=1e-30)).item())
