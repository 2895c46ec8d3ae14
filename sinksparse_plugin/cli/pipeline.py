"""Loading a recipe's pipeline, and generating with it."""

import inspect
from typing import Any

import diffusers
import numpy as np
import torch
import torch.compiler.config
import transformers
from PIL import Image
from rich.progress import Progress
from safetensors import SafetensorError

from sinksparse_plugin.cli.recipe import Generation, Recipe
from sinksparse_plugin.integrations.diffusers.adapters import adapted_transformers
from sinksparse_plugin.small_models import SMALL_MODELS
from sparseattn_core.backends import can_compile
from sparseattn_core.devices import choose_dtype, timed
from sparseattn_core.errors import InputError
from sparseattn_core.paths import expanded
from sparseattn_core.recipes import given


class Generator:
    """A pipeline, set up and called as its recipe says."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device = recipe, device
        self._inputs = {} if recipe.image is None else {"image": _load_image(recipe.image)}
        self.pipe = _load_pipeline(recipe, device)
        self._parameters = inspect.signature(self.pipe.__call__).parameters
        self._makes_video = "num_frames" in self._parameters
        self.has_frames = self._makes_video and recipe.generation.num_frames != 1
        if unknown := sorted((recipe.generation.keywords() | self._inputs).keys() - self._parameters.keys()):
            raise InputError(f"{type(self.pipe).__name__} takes no {unknown[0]}. Leave it out.")
        if not self._inputs and getattr(self._parameters.get("image"), "default", None) is inspect.Parameter.empty:
            raise InputError(f"{type(self.pipe).__name__} starts from a picture. Give --image.")

    def settings(self) -> dict[str, Any]:
        """The generation's keywords as they are used, with the pipeline's defaults filled in."""
        defaults = {
            name: parameter.default for name, parameter in self._parameters.items() if name in Generation.model_fields
        }
        return given(**defaults) | self.recipe.inputs()

    def scheduler_settings(self) -> dict[str, Any]:
        settings = {name: value for name, value in self.pipe.scheduler.config.items() if not name.startswith("_")}
        return {"class": type(self.pipe.scheduler).__name__, **settings}

    def compile(self) -> None:
        """Once attention is sparse, the work round it is most of a call, and compiling halves that."""
        if self.recipe.compile and can_compile(self.device):
            # Z-Image's three kinds of block share one forward, which runs dense and sparse, with padding and without.
            torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 32)
            for model, _ in adapted_transformers(self.pipe).values():
                model.compile_repeated_blocks()

    def warm_up(self, bars: Progress) -> None:
        """On a GPU, compiling and planning convolutions are costs of the first runs only.

        A second length of caption makes the compiler give up on fixed ones.
        """
        if self.device.type == "cuda":
            self.run("warming up", 0, bars, "Warming up", num_inference_steps=2, output_type="np")
            self.run("warming up " * 30, 0, bars, "Warming up", num_inference_steps=2, output_type="latent")

    def timed_frames(self, prompt: str, seed: int, bars: Progress, label: str) -> tuple[np.ndarray, float]:
        """Frames (frames, height, width, 3) from 0 to 1, of which an image is one, and the seconds that they took."""
        output, seconds = timed(lambda: self.run(prompt, seed, bars, label, output_type="np")[0], self.device)
        return output[0] if self._makes_video else output, seconds

    def run(self, prompt: str, seed: int, bars: Progress, label: str, **overrides: Any) -> Any:
        keywords = {**self.recipe.generation.keywords(), **self._inputs, **overrides}
        steps = keywords.get("num_inference_steps", self._parameters["num_inference_steps"].default)
        bar = bars.add_task(label, total=steps)

        def advance(pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            bars.advance(bar)
            return tensors

        try:
            # A CPU generator, so that a seed means the same noise on every device.
            noise = torch.Generator().manual_seed(seed)
            return self.pipe(
                prompt=prompt, generator=noise, callback_on_step_end=advance, return_dict=False, **keywords
            )
        except InputError:
            raise
        except ValueError as error:  # The pipeline's own checks of the size and the prompt.
            raise InputError(str(error)) from error
        finally:
            bars.remove_task(bar)


def _load_image(path: str) -> Image.Image:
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


def _load_pipeline(recipe: Recipe, device: torch.device) -> Any:
    if recipe.model in SMALL_MODELS:  # It loads at once, so progress bars would only be noise.
        diffusers.utils.logging.disable_progress_bar()
        transformers.utils.logging.disable_progress_bar()
    dtypes = {"default": choose_dtype(recipe.dtype, device), "vae": choose_dtype(recipe.vae_dtype, device)}
    try:
        pipe: Any = diffusers.DiffusionPipeline.from_pretrained(
            SMALL_MODELS.get(recipe.model, recipe.model), dtype=dtypes
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"Can't load {recipe.model} as a diffusers pipeline: {error}") from None
    adapted_transformers(pipe)
    if recipe.lora is not None:
        _load_lora(pipe, recipe.lora)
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
