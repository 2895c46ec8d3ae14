"""The method's settings, and the presets that name sets of them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from sparseattn_core.errors import InputError
from sparseattn_core.schema import Schema

MAX_TOP_ROWS = 16

_PRESETS: dict[str, dict[str, Any]] = {"paper": {}, "default": {"sink_rows": 4, "recent_rows": 16}}


class Settings(Schema):
    """The values here are the paper's."""

    preset: Literal["default", "paper"]
    sink_rows: PositiveInt = 1  # At least so many, where the budget has room. Never under 0.01% of the rows.
    recent_rows: PositiveInt = 1  # Likewise.
    top_rows: Annotated[int, Field(ge=0, le=MAX_TOP_ROWS)] = 9
    cluster_rank: PositiveInt = 16
    code_rank: PositiveInt = 32
    lloyd_rounds: NonNegativeInt = 4
    proxies: bool = True

    @classmethod
    def from_preset(cls, preset: str = "default", **overrides: Any) -> Self:
        if preset not in _PRESETS:
            raise InputError(f"preset must be one of {', '.join(_PRESETS)}, not {preset!r}.")
        return cls.parse({"preset": preset, **_PRESETS[preset], **overrides}, "Settings")

    def kernel_obstacle(self) -> str | None:
        """Why the Triton kernels can't run these settings, if they can't."""
        return None if (self.cluster_rank, self.code_rank) == (16, 32) else "the ranks are not 16 and 32"
