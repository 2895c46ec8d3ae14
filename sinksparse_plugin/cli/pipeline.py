"""Generating with a recipe's pipeline, whatever its family."""

import inspect
from typing import Any

import numpy as np
import torch
import torch.compiler.config
from rich.progress import Progress

from sinksparse_plugin.cli.loading import load_image, load_pipeline
from sinksparse_plugin.cli.media import Sound
from sinksparse_plugin.cli.recipe import Generation, Recipe
from sinksparse_plugin.integrations.diffusers.processor_access import denoisers
from sparseattn_core.backends import can_compile
from sparseattn_core.devices import timed
from sparseattn_core.errors import InputError
from sparseattn_core.recipes import given

_FRAME_COUNTS = "num_frames", "frames", "video_length"  # The names that pipelines have for it.
_FPS = 16


class Generator:
    """A pipeline, set up and called as its recipe says."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device = recipe, device
        inputs = {} if recipe.image is None else {"image": load_image(recipe.image)}
        self.pipe = load_pipeline(recipe, device)
        self._defaults = {name: x.default for name, x in inspect.signature(self.pipe.__call__).parameters.items()}
        self._names = {name: self._pipelines_name(name) for name in Generation.model_fields}
        self._keywords = {self._names[name]: value for name, value in recipe.generation.keywords().items()} | inputs
        self.has_frames = self._names["num_frames"] in self._defaults and recipe.generation.num_frames != 1
        self.fps = recipe.fps or round(self._defaults.get("frame_rate") or _FPS)
        if "frame_rate" in self._defaults:
            self._keywords["frame_rate"] = self.fps
        if (
            "guidance_scale" not in self._defaults
            and "guidance_scale" in self._keywords
            and hasattr(self.pipe, "guider")
        ):
            self.pipe.guider = self.pipe.guider.new(guidance_scale=self._keywords.pop("guidance_scale"))
        if unknown := sorted({"prompt", *self._keywords} - self._defaults.keys()):
            raise InputError(f"{type(self.pipe).__name__} takes no {unknown[0]}. Leave it out, or give another model.")
        if not inputs and self._defaults.get("image") is inspect.Parameter.empty:
            raise InputError(f"{type(self.pipe).__name__} starts from a picture. Give --image.")

    def _pipelines_name(self, name: str) -> str:
        """For a field of `Generation`."""
        if name == "num_frames":
            return next((alias for alias in _FRAME_COUNTS if alias in self._defaults), name)
        if name == "guidance_scale" and "true_cfg_scale" in self._defaults and self._defaults.get(name) is None:
            return "true_cfg_scale"  # Qwen-Image ignores the other.
        return name

    def settings(self) -> dict[str, Any]:
        """The generation's keywords as they are used, with the pipeline's defaults filled in."""
        return given(**{name: self._defaults.get(own) for name, own in self._names.items()}) | self.recipe.inputs()

    def scheduler_settings(self) -> dict[str, Any]:
        settings = {name: value for name, value in self.pipe.scheduler.config.items() if not name.startswith("_")}
        return {"class": type(self.pipe.scheduler).__name__, **settings}

    def compile(self) -> None:
        """Once attention is sparse, the work round it is most of a call, and compiling halves that."""
        if self.recipe.compile and can_compile(self.device):
            # Z-Image's three kinds of block share one forward, which runs dense and sparse, with padding and without.
            torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 32)
            for model in denoisers(self.pipe).values():
                if model._repeated_blocks:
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
        frames, _, seconds = self.timed_output(prompt, seed, bars, label)
        return frames, seconds

    def timed_output(
        self, prompt: str, seed: int, bars: Progress, label: str
    ) -> tuple[np.ndarray, Sound | None, float]:
        """With the sound too, of a pipeline that has a vocoder."""
        output, seconds = timed(lambda: self.run(prompt, seed, bars, label, output_type="np"), self.device)
        frames, sound = np.asarray(output[0][0]), None
        if (vocoder := getattr(self.pipe, "vocoder", None)) is not None:
            sound = Sound(output[1][0].float().cpu().numpy(), vocoder.config.output_sampling_rate)
        return frames.reshape(-1, *frames.shape[-3:]), sound, seconds

    def run(self, prompt: str, seed: int, bars: Progress, label: str, **overrides: Any) -> Any:
        def advance(pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            bars.advance(bar)
            return tensors

        optional = overrides | {"callback_on_step_end": advance}
        keywords = self._keywords | {name: value for name, value in optional.items() if name in self._defaults}
        steps: Any = (
            (self._defaults | keywords).get("num_inference_steps") if "callback_on_step_end" in keywords else None
        )
        bar = bars.add_task(label, total=steps)
        try:
            # A CPU generator, so that a seed means the same noise on every device.
            return self.pipe(
                prompt=prompt, generator=torch.Generator().manual_seed(seed), return_dict=False, **keywords
            )
        except InputError:
            raise
        except ValueError as error:  # The pipeline's own checks of the size and the prompt.
            raise InputError(str(error)) from error
        finally:
            bars.remove_task(bar)
