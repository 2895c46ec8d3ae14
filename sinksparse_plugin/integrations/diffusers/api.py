"""Switching sparse attention on and off."""

from pathlib import Path
from typing import Any

from sinksparse_plugin.attention.report import Report
from sinksparse_plugin.automatic.learner import Learner
from sinksparse_plugin.integrations.diffusers.inference import load_processors
from sinksparse_plugin.integrations.diffusers.processors import Swap
from sinksparse_plugin.masks.calibrated import Masks
from sparseattn_core.runs import Run


def apply(target: Any, masks: Masks | str | Path | None = None, **options: Any) -> Run[Report]:
    """Switch sparse attention on. The arguments are those of `load_processors`.

    With no masks, a pipeline's first generations run dense, and masks are made from them. `options` may then also have
    `density`, `cache_dir`, and `Calibration`'s preset and settings.
    """
    if masks is None:
        learner = Learner(target, **options)
        return Run(learner.stats.report, learner.stop)
    processors = load_processors(target, masks, **options)
    return Run(processors.report, Swap(target, processors).undo)
