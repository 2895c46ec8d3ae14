"""One key's files in the cache folder. A damaged one counts as missing, and so is made again."""

from pathlib import Path
from typing import Literal, NamedTuple, get_args

from sinksparse_plugin.calibration.statistics_file import StatisticsHeader
from sinksparse_plugin.integrations.diffusers.calibration import Calibration
from sinksparse_plugin.masks.calibrated import Masks
from sparseattn_core.artifacts import load_header
from sparseattn_core.errors import ArtifactError

Stage = Literal["statistics", "unchecked", "checked", "rejected"]


class Shelf(NamedTuple):
    folder: Path
    key: str

    def path(self, stage: Stage) -> Path:
        return self.folder / f"{self.key}.{stage}.safetensors"

    def masks(self, stage: Stage) -> Masks | None:
        try:
            return Masks.load(self.path(stage))
        except ArtifactError:
            return None

    def put(self, stage: Stage, masks: Masks) -> None:
        """The files of the two first stages go, once they have served."""
        masks.save(self.path(stage), overwrite=True)
        for earlier in set(get_args(Stage)[:2]) - {stage}:
            self.path(earlier).unlink(missing_ok=True)

    def resume(self, calibration: Calibration) -> list[str]:
        """Load what has been observed, and give the digests of its prompts."""
        try:
            prompts = load_header(self.path("statistics"), StatisticsHeader).provenance.prompts
            calibration.load_statistics(self.path("statistics"))
        except ArtifactError:
            return []
        return prompts
