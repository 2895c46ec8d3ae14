"""The options of `apply` and `load_processors`."""

from collections.abc import Sequence

from pydantic import NonNegativeInt, PositiveInt

from sinksparse_plugin.settings import Preset
from sparseattn_core.backends import Backend
from sparseattn_core.errors import InputError
from sparseattn_core.schema import Schema, Share


class Options(Schema):
    # These three are for run-time selection. Masks have their own.
    density: Share | None = None  # With None it is 0.15, and calls that sparsity would not speed up run dense.
    block_size: PositiveInt | None = None  # With None it is 128.
    preset: Preset | None = None

    backend: Backend = "auto"  # "auto" takes the Triton kernels where they can run. "triton" raises elsewhere.
    int8_qk: bool | None = None  # Whether queries and keys are multiplied in 8 bits. With None, as the masks say.
    allow_other_weights: bool = False  # Accept masks of another checkpoint of the same architecture.
    dense_first_steps: NonNegativeInt = 0
    dense_last_steps: NonNegativeInt = 0
    dense_layers: Sequence[int] = ()  # Negative ones count from the end.

    def dense_layers_among(self, count: int) -> frozenset[int]:
        if outside := [layer for layer in self.dense_layers if not -count <= layer < count]:
            raise InputError(f"dense_layers has {outside[0]}, and the model has the layers 0 to {count - 1}.")
        return frozenset(layer % count for layer in self.dense_layers)
