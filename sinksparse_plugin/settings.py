"""The method's settings, and the presets that name sets of them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor

from sinksparse_plugin.masks.tiling import tiling
from sparseattn_core.block_sparse.kernels.constants import GROUPS_IN_BLOCK
from sparseattn_core.block_sparse.pattern import Pattern
from sparseattn_core.schema import PresetSchema

Preset = Literal["default", "paper"]

_PRESETS: dict[str, dict[str, Any]] = {
    "paper": {
        "block_size": 128,
        "compensation": "paper",
        "order": "rows",
        "score": "mass",
        "threshold": "row",
        "phase_weights": [1],
    },
    "default": {
        "block_size": 128,
        "compensation": "disjoint",
        "order": "tiled",
        "score": "error",
        "threshold": "model",
        "phase_weights": [2, 1.2, 0.8, 0.6, 0.4],
        "precision": "auto",
    },
}


class Settings(Pattern, PresetSchema):
    """Everything that calibration and inference must agree on. A masks file records it."""

    presets = _PRESETS

    preset: Preset
    order: Literal["rows", "tiled"]
    score: Literal["mass", "error"]
    threshold: Literal["row", "model"]  # One τ for every row, or one score for the whole model.
    phase_weights: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]  # Relative densities, first steps first.
    correction: bool = False  # By mean queries. Files of format version 1 lack it, and were used without it.

    @model_validator(mode="after")
    def _errors_need_whole_groups(self) -> Self:
        if self.score == "error" and self.block_size % self.group_size:
            raise ValueError(f"group_size {self.group_size} must divide block_size {self.block_size}")
        return self

    @model_validator(mode="after")
    def _correction_needs_its_pattern(self) -> Self:
        if self.correction and not self._can_correct():
            raise ValueError("correction needs compensation='disjoint', and a group_size of a quarter of block_size")
        return self

    def _can_correct(self) -> bool:
        return self.compensation == "disjoint" and self.block_size == GROUPS_IN_BLOCK * self.group_size

    def observed(self) -> dict[str, Any]:
        """The settings that calibration's statistics depend on. The others come only after the masks."""
        return self.model_dump(exclude={"correction", "precision"})

    def token_order(self, grid: tuple[int, int, int], like: Tensor) -> Tensor | None:
        """The model's position of each token of `like` (batch, tokens, ...) in the masks' order, if the two differ."""
        return None if self.order == "rows" else tiling(grid, self.block_size, like.shape[1], like.device)

    @classmethod
    def from_preset(cls, preset: str = "default", **overrides: Any) -> Self:
        """`default` has the correction wherever its other settings allow it."""
        if "int8_qk" in overrides:  # Either answer leaves nothing for "auto" to choose.
            overrides = {"precision": "16bit", **overrides}
        # The block size may be given as text.
        block_size = super().from_preset(preset, **overrides | {"group_size": 1, "correction": False}).block_size
        # Four groups to a block: with blocks of 128, the pooled branch is 3% of dense attention's work.
        overrides = {"group_size": max(block_size // GROUPS_IN_BLOCK, 1), **overrides}
        corrects = preset == "default" and super().from_preset(preset, **overrides)._can_correct()
        return super().from_preset(preset, **{"correction": corrects, **overrides})
