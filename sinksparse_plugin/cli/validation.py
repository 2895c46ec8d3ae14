"""Checking sparse generations against dense ones, on prompts that no masks were calibrated on."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import mean
from typing import Any, TextIO

import numpy as np
from rich.progress import Progress

from sinksparse_plugin.cli.evaluation.metrics import psnr
from sinksparse_plugin.cli.pipeline import Generator
from sinksparse_plugin.integrations.diffusers.api import apply
from sinksparse_plugin.masks.calibrated import Masks
from sinksparse_plugin.masks.header import Validation
from sparseattn_core.cli import say
from sparseattn_core.devices import describe
from sparseattn_core.errors import InputError

_DENSITY_STEPS = 32  # A target is searched for among the multiples of 1/32, in five tries.


@dataclass
class Validator:
    """It holds the dense outputs, so that any number of masks can be checked against them."""

    generator: Generator
    prompts: list[str]
    seeds: list[int]
    options: dict[str, Any]  # For `apply`.
    bars: Progress

    def __post_init__(self) -> None:
        self.generator.compile()
        self._dense = self._generate("Checking: dense")

    def _generate(self, label: str) -> list[tuple[np.ndarray, float]]:
        self.generator.warm_up(self.bars)
        pairs = zip(self.prompts, self.seeds, strict=True)
        return [self.generator.timed_frames(prompt, seed, self.bars, label) for prompt, seed in pairs]

    def check(self, masks: Masks | None, density: float | None = None) -> Validation:
        """With masks, or with blocks that are selected at a density."""
        with apply(self.generator.pipe, masks, **self.options | {"density": density}) as run:
            sparse = self._generate(f"Checking: density {masks.density if masks else density:.2f}")
        return Validation(
            prompts=self.prompts,
            seeds=self.seeds,
            psnr=mean(psnr(frames, dense) for (frames, _), (dense, _) in zip(sparse, self._dense, strict=True)),
            speed_up=sum(seconds for _, seconds in self._dense) / sum(seconds for _, seconds in sparse),
            device=describe(self.generator.device),
            backend=run.report().backend,
        )


def lowest_density(
    target: float, psnr_at: Callable[[float], float], remark: str = "", file: TextIO | None = None
) -> float:
    failing, reaching = 0, _DENSITY_STEPS + 1
    while reaching - failing > 1:
        middle = (failing + reaching) // 2
        found = psnr_at(middle / _DENSITY_STEPS)
        say(f"Density {middle / _DENSITY_STEPS:.3f} gives {found:.1f} dB.", file)
        failing, reaching = (failing, middle) if found >= target else (middle, reaching)
    if reaching > _DENSITY_STEPS:
        raise InputError(f"No density reaches {target} dB. Lower the target{remark and ': ' + remark}.")
    return reaching / _DENSITY_STEPS
