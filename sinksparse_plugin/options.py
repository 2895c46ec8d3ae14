"""How masks are to be run."""

import copy
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import NonNegativeInt

from sparseattn_core.backends import Backend
from sparseattn_core.errors import InputError
from sparseattn_core.schema import Schema

_ROUNDING = 0.005  # Of a noise level that has been through bfloat16.


class Options(Schema):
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


class DenseSteps:
    """Tells a step by its noise level, from the pipeline's schedule, so that neither guidance nor a cache miscounts."""

    def __init__(self, target: Any, options: Options) -> None:
        self._first, self._last = options.dense_first_steps, options.dense_last_steps
        if (self._first or self._last) and not hasattr(target, "scheduler"):
            raise InputError("A bare transformer has no steps to keep dense. Give the pipeline.")
        self._pipeline: weakref.ref[Any] | None = weakref.ref(target)  # Or the model's own hooks would keep it alive.
        self._timesteps: torch.Tensor | None = None
        self._start = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pipeline": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "DenseSteps":
        """It follows the pipeline's copy, if that is being copied too."""
        duplicate, pipeline = copy.copy(self), self._pipeline and memo.get(id(self._pipeline()))
        duplicate._pipeline = self._pipeline if pipeline is None else weakref.ref(pipeline)
        return duplicate

    def reason_for_dense(self, noise_level: float) -> str | None:
        if not (self._first or self._last):
            return None
        pipeline = self._pipeline and self._pipeline()
        timesteps = pipeline.scheduler.timesteps if pipeline else torch.zeros(1)
        gap, step = (timesteps / 1000 - noise_level).abs().min(0)
        if gap > _ROUNDING:
            return "dense steps were asked for, and the pipeline's schedule lacks this one"
        if timesteps is not self._timesteps:  # A new generation. Video-to-video starts part-way.
            self._timesteps, self._start = timesteps, int(step)
        is_dense = step < self._start + self._first or step >= len(timesteps) - self._last
        return "the step was asked to be dense" if is_dense else None
