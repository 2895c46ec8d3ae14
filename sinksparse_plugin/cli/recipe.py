"""A diffusion model's recipe, and the command-line options that override it."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, StrictBool, model_validator

from sinksparse_plugin.masks.header import MasksHeader, Provenance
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
    guidance_scale_2: NonNegativeFloat | None = None  # Of Wan2.2's second expert.
    negative_prompt: str | None = None

    def keywords(self) -> dict[str, Any]:
        """An empty negative prompt is left out, as it is the pipelines' default."""
        return {name: value for name, value in self if value not in (None, "")}


class Recipe(BaseRecipe):
    path_keys = ("model", "lora", "image", "prompts", "test_prompts")

    lora: str | None = None
    image: str | None = None
    prompts: str = "scenes"
    test_prompts: str = "scenes-test"
    checks: NonNegativeInt = 2
    seeds: PositiveInt = 1
    vae_dtype: DtypeName = "float32"
    vae_tiling: bool = False
    offload: Literal["none", "model"] = "none"
    compile: bool = True
    fp8_linear: bool = False
    scheduler: dict[str, _SchedulerValue] = Field(default_factory=dict)
    generation: Generation = Generation()
    fps: PositiveInt | None = None
    density: Share | None = None
    tau: Share | None = None
    target_psnr: PositiveFloat | None = None

    @model_validator(mode="after")
    def _one_sparsity(self) -> Self:
        if sum(value is not None for value in (self.density, self.tau, self.target_psnr)) > 1:
            raise ValueError("give only one of density, tau and target_psnr")
        return self

    def inputs(self) -> dict[str, Any]:
        """All that is given of a generation, but for its prompt and seed."""
        return self.generation.keywords() | given(lora=self.lora, image=self.image, fp8_linear=self.fp8_linear or None)

    def with_generation(self, **keywords: Any) -> Self:
        """Command-line options override the recipe. Those left out are None."""
        return self._with(generation={**dict(self.generation), **given(**keywords)})

    def with_calibrated(self, provenance: Provenance, is_overriding: bool) -> Self:
        """With the size, steps, guidance and scheduler that masks were made at: over the recipe's, or in their gaps."""
        calibrated = {name: value for name, value in provenance.generation.items() if name in Generation.model_fields}
        generations, schedulers = [calibrated, given(**dict(self.generation))], [provenance.scheduler, self.scheduler]
        if is_overriding:
            generations.reverse()
            schedulers.reverse()
        return self._with(generation=generations[0] | generations[1], scheduler=schedulers[0] | schedulers[1])

    def with_method_of(self, header: MasksHeader) -> Self:
        """With the settings and the sparsity of a file."""
        sparsity = header.provenance.density, header.provenance.tau, None
        return self._with(method=header.settings.model_dump()).with_sparsity(*sparsity)

    def with_sparsity(self, density: float | None, tau: float | None, target_psnr: float | None) -> Self:
        sparsity = {"density": density, "tau": tau, "target_psnr": target_psnr}
        return self._with(**sparsity) if given(**sparsity) else self
