"""A diffusion model's recipe, and the command-line options that override it."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, StrictBool, model_validator

from sinksparse_plugin.masks import MasksHeader
from sparseattn_core.artifacts import load_header
from sparseattn_core.recipes import BaseRecipe, DtypeName, given
from sparseattn_core.schema import Schema, Share

# A number in quotes is still a number.
_SchedulerValue = Annotated[StrictBool | int | float | bool | str | None, Field(union_mode="left_to_right")]


class Generation(Schema):
    """Keywords of the pipeline's call. Those left out keep the pipeline's defaults."""

    height: PositiveInt | None = None
    width: PositiveInt | None = None
    num_frames: PositiveInt | None = None
    num_inference_steps: PositiveInt | None = None
    guidance_scale: NonNegativeFloat | None = None
    negative_prompt: str | None = None

    def keywords(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class Recipe(BaseRecipe):
    path_keys = ("model", "prompts", "test_prompts")

    prompts: str = "scenes"
    test_prompts: str = "scenes-test"
    checks: NonNegativeInt = 2
    seeds: PositiveInt = 1
    vae_dtype: DtypeName = "float32"
    offload: Literal["none", "model"] = "none"
    compile: bool = True
    scheduler: dict[str, _SchedulerValue] = Field(default_factory=dict)
    generation: Generation = Generation()
    fps: PositiveInt = 16
    density: Share | None = None
    tau: Share | None = None
    target_psnr: PositiveFloat | None = None

    @model_validator(mode="after")
    def _one_sparsity(self) -> Self:
        if sum(value is not None for value in (self.density, self.tau, self.target_psnr)) > 1:
            raise ValueError("give only one of density, tau and target_psnr")
        return self

    def with_generation(
        self, height: int | None, width: int | None, frames: int | None, steps: int | None, guidance: float | None
    ) -> Self:
        sizes = given(height=height, width=width, num_frames=frames, num_inference_steps=steps, guidance_scale=guidance)
        return self._with(generation={**self.generation.keywords(), **sizes})

    def like_masks(self, path: Path) -> Self:
        """With the settings and the sparsity of a file."""
        header = load_header(path, MasksHeader)
        sparsity = header.provenance.density, header.provenance.tau, None
        return self._with(method=header.settings.model_dump()).with_sparsity(*sparsity)

    def with_size_of(self, generation: dict[str, Any]) -> Self:
        height, width, frames = map(generation.get, ("height", "width", "num_frames"))
        return self.with_generation(height, width, frames, None, None)

    def with_sparsity(self, density: float | None, tau: float | None, target_psnr: float | None) -> Self:
        sparsity = {"density": density, "tau": tau, "target_psnr": target_psnr}
        return self._with(**sparsity) if given(**sparsity) else self
