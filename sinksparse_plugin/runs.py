"""Switching sparse attention on and off."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from sinksparse_plugin.automatic.learner import Learner
from sinksparse_plugin.inference import load_processors
from sinksparse_plugin.masks import Masks
from sinksparse_plugin.processors import Swap
from sinksparse_plugin.report import Report, Tally


class Run:
    """Sparse attention that is switched on until `remove()`, or the end of a `with` block."""

    def __init__(self, tally: Tally, undo: Callable[[], None]) -> None:
        self._tally, self._undo = tally, undo

    def report(self) -> Report:
        return self._tally.report()

    def remove(self) -> None:
        undo, self._undo = self._undo, lambda: None
        undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def apply(target: Any, masks: Masks | str | Path | None = None, **options: Any) -> Run:
    """Switch sparse attention on. The arguments are those of `load_processors`.

    With no masks, a pipeline's first generations run dense, and masks are made from them. `options` may then also have
    `density`, `cache_dir`, and `Calibration`'s preset and settings.
    """
    if masks is None:
        learner = Learner(target, **options)
        return Run(learner.tally, learner.stop)
    processors = load_processors(target, masks, **options)
    return Run(processors.tally, Swap(target, processors).undo)
