"""Switching sparse attention on and off."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from sinksparse_plugin.attention.report import Report
from sinksparse_plugin.integrations.diffusers.inference import Processors, load_processors
from sinksparse_plugin.integrations.diffusers.processors import Swap
from sinksparse_plugin.masks.calibrated import Masks
from sparseattn_core import runs


class Run(runs.Run[Report]):
    def __init__(self, target: Any, processors: Processors) -> None:
        super().__init__(processors.report, Swap(target, processors).undo)
        self._processors = processors

    def paused(self) -> AbstractContextManager[None]:
        """Inside it, this thread's calls run stock attention."""
        return self._processors.paused()


def apply(target: Any, masks: Masks | str | Path | None = None, **options: Any) -> Run:
    """Switch sparse attention on. The arguments are those of `load_processors`."""
    return Run(target, load_processors(target, masks, **options))
