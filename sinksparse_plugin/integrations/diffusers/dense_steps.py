"""Steps that the user wants dense: a generation's first and last, and all of a thread's while it is paused."""

import copy
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sinksparse_plugin.attention.options import Options
from sparseattn_core.errors import InputError

_ROUNDING = 0.005  # Of a noise level that has been through bfloat16.


class _Pauses(threading.local):
    depth = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Pauses, ()


class DenseSteps:
    """Tells a step from the pipeline's scheduler, so that neither guidance nor a cache miscounts.

    A call's noise level is looked up in the schedule. Without one, the scheduler's own count of its steps serves.
    """

    def __init__(self, target: Any, options: Options) -> None:
        self._first, self._last = options.dense_first_steps, options.dense_last_steps
        if (self._first or self._last) and not hasattr(target, "scheduler"):
            raise InputError("A bare transformer has no steps to keep dense. Give the pipeline.")
        self._pipeline: weakref.ref[Any] | None = weakref.ref(target)  # Or the model's own hooks would keep it alive.
        self._timesteps: torch.Tensor | None = None
        self._start, self._pauses = 0, _Pauses()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses.depth += 1
        try:
            yield
        finally:
            self._pauses.depth -= 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pipeline": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "DenseSteps":
        """It follows the pipeline's copy, if that is being copied too."""
        duplicate, pipeline = copy.copy(self), self._pipeline and memo.get(id(self._pipeline()))
        duplicate._pipeline = self._pipeline if pipeline is None else weakref.ref(pipeline)
        duplicate._pauses = _Pauses()
        return duplicate

    def reason_for_dense(self, noise_level: float | None) -> str | None:
        if self._pauses.depth:
            return "the run is paused"
        if not (self._first or self._last):
            return None
        pipeline = self._pipeline and self._pipeline()
        scheduler: Any = pipeline and pipeline.scheduler
        timesteps = scheduler.timesteps if scheduler else torch.zeros(1)
        if noise_level is None:
            if not hasattr(scheduler, "step_index"):
                return "dense steps were asked for, and the pipeline's scheduler doesn't count its steps"
            self._start = getattr(scheduler, "begin_index", None) or 0
            step = self._start if scheduler.step_index is None else scheduler.step_index
        else:
            gap, step = (timesteps / 1000 - noise_level).abs().min(0)
            if gap > _ROUNDING:
                return "dense steps were asked for, and the pipeline's schedule lacks this one"
            if timesteps is not self._timesteps:  # A new generation. Video-to-video starts part-way.
                self._timesteps, self._start = timesteps, int(step)
        is_dense = step < self._start + self._first or step >= len(timesteps) - self._last
        return "the step was asked to be dense" if is_dense else None
