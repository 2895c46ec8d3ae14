"""What a masks file says about its masks."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt

from sinksparse_plugin.settings import Settings
from sparseattn_core.artifacts import Header
from sparseattn_core.fingerprint import Fingerprint
from sparseattn_core.schema import Schema, Share


class Phase(Schema):
    """A part of the generation with masks of its own."""

    lowest_noise: float = 0.0
    highest_noise: float = 1.0
    calls: PositiveInt  # The transformer calls that calibration saw in it: its weight in the mean density.


class MaskSet(Schema):
    """The masks of one transformer at one grid."""

    transformer: str
    grid: tuple[PositiveInt, PositiveInt, PositiveInt]
    phases: Annotated[list[Phase], Field(min_length=1)]

    def phase_at(self, noise_level: float) -> int | None:
        level = min(max(noise_level, 0.0), 1.0)
        return next((n for n, p in enumerate(self.phases) if p.lowest_noise <= level <= p.highest_noise), None)


class Provenance(Schema):
    """What the masks were calibrated on, and what was asked of them."""

    model: str = ""
    prompts: list[str] = Field(default_factory=list)
    seeds: list[int] = Field(default_factory=list)
    generation: dict[str, Any] = Field(default_factory=dict)
    scheduler: dict[str, Any] = Field(default_factory=dict)
    density: Share | None = None
    tau: Share | None = None


class Validation(Schema):
    """Sparse against dense, on prompts and seeds that the masks were not calibrated on."""

    prompts: list[str]
    seeds: list[int]
    psnr: float
    speed_up: float  # Of whole generations.
    device: str
    backend: str
    target_psnr: float | None = None  # If given, the density was chosen on these prompts.

    def __str__(self) -> str:
        prompts = "prompts that chose the density" if self.target_psnr else "prompts not calibrated on"
        speed = f"{self.speed_up:.2f}× as fast ({self.backend} back end, {self.device})"
        return f"On {len(self.prompts)} {prompts}: {self.psnr:.1f} dB PSNR against dense, and {speed}."


class Addition(Schema):
    """Of grids that were added to a file later."""

    grids: list[tuple[PositiveInt, PositiveInt, PositiveInt]]
    provenance: Provenance
    validation: Validation | None


class MasksHeader(Header):
    kind = "masks"
    format_version = 3

    settings: Settings
    provenance: Provenance
    fingerprints: dict[str, Fingerprint]
    sets: Annotated[list[MaskSet], Field(min_length=1)]
    validation: Validation | None = None
    additions: list[Addition] = Field(default_factory=list)

    def provenance_for(self, generation: dict[str, Any]) -> Provenance:
        """That of the calibration whose size is most like the one in these keywords of a pipeline's call."""
        size = {name: generation[name] for name in ("height", "width", "num_frames") if generation.get(name)}
        known = [self.provenance, *(addition.provenance for addition in self.additions)]
        return max(known, key=lambda x: sum(x.generation.get(name) == value for name, value in size.items()))
