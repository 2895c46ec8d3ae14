"""Making `attn_implementation="openattention"` work once the package has been imported.

An attention function alone is not enough, since the plugin must also supply the cache. So a model that names it is
patched when it has been built. Other models are not touched. Nothing here imports torch until a model does name it.
"""

import importlib
from collections.abc import Callable
from typing import Any

import wrapt

ATTENTION_NAME = "openattention"


def _patching() -> Any:
    """Importing it registers the attention function."""
    return importlib.import_module("openattn_plugin.integrations.transformers.patch")


def _before_choice(method: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if ATTENTION_NAME in (*args, *kwargs.values()):
        _patching().require_supported(model.config)
    return method(*args, **kwargs)


def _after_choice(method: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = method(*args, **kwargs)
    if model.config._attn_implementation == ATTENTION_NAME:
        _patching().Patch.install_if_decoder(model)
    return result


def _wrap_model_class(modeling_utils: Any) -> None:
    wrapt.wrap_function_wrapper(modeling_utils, "PreTrainedModel.get_correct_attn_implementation", _before_choice)
    for method in ("post_init", "set_attn_implementation"):
        wrapt.wrap_function_wrapper(modeling_utils, f"PreTrainedModel.{method}", _after_choice)


def register() -> None:
    wrapt.register_post_import_hook(_wrap_model_class, "transformers.modeling_utils")
