"""`attn_processors` and `set_attn_processor` for the diffusers classes that lack them."""

from types import ModuleType
from typing import Any

import wrapt

from sparseattn_core.errors import InputError

_DENOISER_NAMES = ("transformer", "transformer_2", "unet")


def denoisers(target: Any) -> dict[str, Any]:
    """A pipeline's denoisers by component name, or a bare model as "transformer". Compiled ones are unwrapped."""
    if hasattr(target, "named_modules"):
        found = {"transformer": target}
    else:
        others = [
            name
            for name, x in getattr(target, "__dict__", {}).items()
            if "transformer" in name and hasattr(x, "named_modules")
        ]
        found = {name: getattr(target, name, None) for name in (*_DENOISER_NAMES, *others)}
    return {name: getattr(model, "_orig_mod", model) for name, model in found.items() if model is not None}


def attention_modules(target: Any) -> dict[str, tuple[Any, Any]]:
    """Each attention module and its denoiser, by its processor's key.

    The first denoiser's keys are the ones that it uses itself, so that one dict suits it and its pipeline.
    """
    return {
        f"{component + '.' if position else ''}{name}.processor": (module, model)
        for position, (component, model) in enumerate(denoisers(target).items())
        for name, module in model.named_modules()
        if hasattr(module, "processor") and (hasattr(module, "set_processor") or "Attention" in type(module).__name__)
    }


def layer_of(processor: Any) -> Any:
    """The `SparseLayer` behind one of our processors, or None for any other."""
    return getattr(processor, "_sparse_layer", None)


def get_processors(self: Any) -> dict[str, Any]:
    """Every attention processor of the denoisers, by key."""
    return {key: module.processor for key, (module, _) in attention_modules(self).items()}


def set_attn_processor(self: Any, processor: Any) -> None:
    """Set one processor everywhere, or each from a dict with the keys of `attn_processors`. The dict is left intact."""
    modules = attention_modules(self)
    processors = processor if isinstance(processor, dict) else dict.fromkeys(modules, processor)
    if odd_keys := sorted(modules.keys() ^ processors.keys()):
        problem = "is missing" if odd_keys[0] in modules else "is not in this model"
        raise InputError(f"The processor {odd_keys[0]} {problem}. Give a dict with the keys of `attn_processors`.")
    for module, _ in modules.values():
        if layer := layer_of(module.processor):
            layer.shared.tracker.detach()
    for key, (module, model) in modules.items():
        if hasattr(module, "set_processor"):
            module.set_processor(processors[key])
        else:  # As in Mochi.
            module.processor = processors[key]
        if layer := layer_of(module.processor):
            layer.shared.tracker.attach(model)


def add_where_missing() -> None:
    """Add the two names to each class now, or when diffusers gets to define it."""
    for module_name, class_name in (
        ("diffusers.pipelines.pipeline_utils", "DiffusionPipeline"),
        ("diffusers.models.transformers.transformer_z_image", "ZImageTransformer2DModel"),
    ):

        def add(module: ModuleType, class_name: str = class_name) -> None:
            cls = getattr(module, class_name)
            if not hasattr(cls, "attn_processors"):
                cls.attn_processors = property(get_processors)
            if not hasattr(cls, "set_attn_processor"):
                cls.set_attn_processor = set_attn_processor

        wrapt.register_post_import_hook(add, module_name)
