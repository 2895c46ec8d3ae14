"""The adapters of the model families that can be calibrated. Any other family runs without one."""

from typing import Any

from sinksparse_plugin.integrations.diffusers.adapters.base import Adapter
from sinksparse_plugin.integrations.diffusers.adapters.wan import VaceAdapter, WanAdapter
from sinksparse_plugin.integrations.diffusers.adapters.zimage import ZImageAdapter
from sinksparse_plugin.integrations.diffusers.processor_access import denoisers
from sparseattn_core.errors import UnsupportedError

_ADAPTERS: tuple[Adapter, ...] = (WanAdapter(), VaceAdapter(), ZImageAdapter())


def find_adapter(model: Any) -> Adapter | None:
    return next((adapter for adapter in _ADAPTERS if isinstance(model, adapter.model_class)), None)


def adapter_for(model: Any) -> Adapter:
    if adapter := find_adapter(model):
        return adapter
    supported = ", ".join(adapter.model_class.__name__ for adapter in _ADAPTERS)
    raise UnsupportedError(
        f"{type(model).__name__} is not supported by calibration and masks, which are for {supported}. "
        "Use no masks: `apply(pipe)` and `sinksparse generate` then select the blocks at run time."
    )


def adapted_transformers(target: Any) -> dict[str, tuple[Any, Adapter]]:
    """The transformers of a pipeline, or a bare one, with their adapters, by component name."""
    models = denoisers(target) or {"transformer": target}
    return {name: (model, adapter_for(model)) for name, model in models.items()}
