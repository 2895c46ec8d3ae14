"""The method's settings, and the presets that name sets of them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor

from sinksparse_plugin.masks.tiling import tiling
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

    @model_validator(mode="after")
    def _errors_need_whole_groups(self) -> Self:
        if self.score == "error" and self.block_size % self.group_size:
            raise ValueError(f"group_size {self.group_size} must divide block_size {self.block_size}")
        return self

    def token_order(self, grid: tuple[int, int, int], like: Tensor) -> Tensor | None:
        """The model's position of each token of `like` (batch, tokens, ...) in the masks' order, if the two differ."""
        return None if self.order == "rows" else tiling(grid, self.block_size, like.shape[1], like.device)

    @classmethod
    def from_preset(cls, preset: str = "default", **overrides: Any) -> Self:
        block_size = (
            super().from_preset(preset, **{"group_size": 1, **overrides}).block_size
        )  # It may be given as text.
        # Four groups to a block: with blocks of 128, the pooled branch is 3% of dense attention's work.
        return super().from_preset(preset, **{"group_size": max(block_size // 4, 1), **overrides})
