"""The options of `apply` and `load_processors`."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from sinksparse_plugin.settings import Preset
from sparseattn_core.backends import Backend
from sparseattn_core.block_sparse.pattern import Precision
from sparseattn_core.errors import InputError
from sparseattn_core.schema import Schema, Share


class Options(Schema):
    # These three are for run-time selection. Masks have their own.
    density: Share | None = None  # With None it is 0.15, and calls that sparsity would not speed up run dense.
    block_size: PositiveInt | None = None  # With None it is 128.
    preset: Preset | None = None

    backend: Backend = "auto"  # "auto" takes the Triton kernels where they can run. "triton" raises elsewhere.
    precision: Precision | None = None  # Of the two products. With None it is as the masks say, or else "auto".
    int8_qk: bool | None = None  # Whether queries and keys alone are multiplied in 8 bits, or nothing is.
    allow_other_weights: bool = False  # Accept masks of another checkpoint of the same architecture.
    dense_first_steps: NonNegativeInt = 0
    dense_last_steps: NonNegativeInt = 0
    dense_layers: Sequence[int] = ()  # Negative ones count from the end.

    @model_validator(mode="after")
    def _one_rounding(self) -> Self:
        if self.precision is not None and self.int8_qk is not None:
            raise ValueError("give only one of precision and int8_qk")
        return self

    def rounding(self) -> dict[str, Any]:
        """The fields of a `Pattern` that these override."""
        if self.precision is None and self.int8_qk is None:
            return {}
        return {"precision": self.precision or "16bit", "int8_qk": bool(self.int8_qk)}

    def dense_layers_among(self, count: int) -> frozenset[int]:
        if outside := [layer for layer in self.dense_layers if not -count <= layer < count]:
            raise InputError(f"dense_layers has {outside[0]}, and the model has the layers 0 to {count - 1}.")
        return frozenset(layer % count for layer in self.dense_layers)
