"""Loading a recipe's pipeline, LoRA and input image."""

from collections.abc import Callable
from typing import Any

import diffusers
import torch
import transformers
from PIL import Image
from safetensors import SafetensorError

from sinksparse_plugin.cli.recipe import Recipe
from sinksparse_plugin.integrations.diffusers.fp8_linear import quantise_linears, require_fp8_linear
from sinksparse_plugin.integrations.diffusers.processors import attention_layers, require_denoisers
from sinksparse_plugin.small_models import SMALL_MODELS
from sparseattn_core.devices import choose_dtype
from sparseattn_core.errors import InputError
from sparseattn_core.patching import wrap_method
from sparseattn_core.paths import expanded


def load_image(path: str) -> Image.Image:
    try:
        with Image.open(expanded(path)) as image:
            return diffusers.utils.load_image(image)  # It turns a photograph upright, and makes it RGB.
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"Can't read {path} as a picture: {error}") from None


def _load_lora(pipe: Any, source: str) -> None:
    path = expanded(source)
    try:
        pipe.load_lora_weights(
            str(path.parent) if path.is_file() else source, weight_name=path.name if path.is_file() else None
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Can't load {source} as a LoRA for this model: {error}") from None
    if not pipe.get_active_adapters():  # diffusers only warns when none of the file's keys matches.
        raise InputError(f"{source} has no LoRA weights for this model.")


def _set_up_vae(vae: Any, recipe: Recipe) -> None:
    def decode(stock: Callable[..., Any], latents: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return stock(latents.to(vae.dtype), *args, **kwargs)

    wrap_method(vae, "decode", decode)  # Many pipelines take the VAE's dtype for the transformer's.
    if recipe.vae_tiling:
        if not hasattr(vae, "use_tiling"):
            raise InputError(f"{type(vae).__name__} can't decode in tiles. Take vae_tiling out of the recipe.")
        vae.enable_tiling()


def load_pipeline(recipe: Recipe, device: torch.device) -> Any:
    if recipe.model in SMALL_MODELS:  # It loads at once, so progress bars would only be noise.
        diffusers.utils.logging.disable_progress_bar()
        transformers.utils.logging.disable_progress_bar()
    dtypes = {"default": choose_dtype(recipe.dtype, device), "vae": choose_dtype(recipe.vae_dtype, device)}
    if recipe.fp8_linear:
        require_fp8_linear(device, dtypes["default"])
    try:
        pipe: Any = diffusers.DiffusionPipeline.from_pretrained(
            SMALL_MODELS.get(recipe.model, recipe.model), dtype=dtypes
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"Can't load {recipe.model} as a diffusers pipeline: {error}") from None
    for model in require_denoisers(pipe).values():
        attention_layers(model)
    if getattr(pipe, "vae", None) is not None:
        _set_up_vae(pipe.vae, recipe)
    if recipe.lora is not None:
        _load_lora(pipe, recipe.lora)
    if recipe.fp8_linear:
        quantise_linears(pipe)
    if unknown := sorted(recipe.scheduler.keys() - pipe.scheduler.config.keys()):
        raise InputError(f"{type(pipe.scheduler).__name__} has no setting {unknown[0]!r}. Mend the recipe.")
    for name, value in recipe.scheduler.items():
        if isinstance(value, bool) and type(pipe.scheduler.config[name]) in (int, float):
            raise InputError(f"The scheduler's {name} must be a number, not true or false. Mend the recipe.")
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, **recipe.scheduler)
    pipe.set_progress_bar_config(disable=True)
    if recipe.offload == "model" and device.type != "cpu":
        pipe.enable_model_cpu_offload(device=device)
    else:
        pipe.to(device)
    return pipe
