"""A language model's recipe, and the command-line options that override it."""

from typing import Any, Literal

from pydantic import PositiveInt

from openattn_plugin.attention.prefill_plan import Prefill
from openattn_plugin.cluster_index.geometry import Geometry
from openattn_plugin.settings import Settings
from sparseattn_core.bundled import bundled_folder
from sparseattn_core.recipes import BaseRecipe
from sparseattn_core.schema import Share


class Recipe(BaseRecipe):
    path_keys = ("model", "prompts", "geometry")

    prompts: str = "passages"
    geometry: str | None = None
    budget: Share | Literal["adaptive"] | None = None
    prefill: Prefill = "auto"
    max_new_tokens: PositiveInt = 256
    thinking: bool = False  # Qwen3 thinks unless told not to, and may use up `max_new_tokens` before it answers.

    def apply_keywords(self) -> dict[str, Any]:
        """For `apply`. They are checked here, before the model loads."""
        bundled = {file.stem: file for file in bundled_folder("calibration_masks").glob("*.safetensors")}
        geometry = None if self.geometry is None else Geometry.load(bundled.get(self.geometry, self.geometry))
        options = {"budget": self.budget, "prefill": self.prefill, "geometry": geometry}
        return options | Settings.from_preset(**self.method).model_dump()
