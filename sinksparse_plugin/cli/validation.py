"""Checking masks on prompts that they were not calibrated on."""

from dataclasses import dataclass
from statistics import mean

import numpy as np
from rich.progress import Progress

from sinksparse_plugin.cli.evaluation.metrics import psnr
from sinksparse_plugin.cli.pipeline import Generator
from sinksparse_plugin.integrations.diffusers.api import apply
from sinksparse_plugin.masks.calibrated import Masks
from sinksparse_plugin.masks.header import Validation
from sparseattn_core.backends import Backend
from sparseattn_core.devices import describe


@dataclass
class Validator:
    """It holds the dense outputs, so that any number of masks can be checked against them."""

    generator: Generator
    prompts: list[str]
    seeds: list[int]
    backend: Backend
    bars: Progress

    def __post_init__(self) -> None:
        self.generator.compile()
        self._dense = self._generate("Checking: dense")

    def _generate(self, label: str) -> list[tuple[np.ndarray, float]]:
        self.generator.warm_up(self.bars)
        pairs = zip(self.prompts, self.seeds, strict=True)
        return [self.generator.timed_frames(prompt, seed, self.bars, label) for prompt, seed in pairs]

    def check(self, masks: Masks) -> Validation:
        with apply(self.generator.pipe, masks, backend=self.backend) as run:
            sparse = self._generate(f"Checking: density {masks.density:.2f}")
        return Validation(
            prompts=self.prompts,
            seeds=self.seeds,
            psnr=mean(psnr(frames, dense) for (frames, _), (dense, _) in zip(sparse, self._dense, strict=True)),
            speed_up=sum(seconds for _, seconds in self._dense) / sum(seconds for _, seconds in sparse),
            device=describe(self.generator.device),
            backend=run.report().backend,
        )
