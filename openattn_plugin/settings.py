"""The method's settings, and the presets that name sets of them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from openattn_plugin.kernels.constants import MAX_TOP_TOKENS
from sparseattn_core.schema import PresetSchema, Share

_PRESETS: dict[str, dict[str, Any]] = {
    "paper": {"search": "flat", "sink_rows": 1, "recent_rows": 1, "lloyd_rounds": 4},
    "default": {"search": "two_level", "sink_rows": 1, "recent_rows": 8, "lloyd_rounds": 8},
}
_UNUSED = {"flat": ("opening_sigmas", "most_opened"), "two_level": ("top_rows", "cluster_rank", "code_rank")}


class Settings(PresetSchema):
    presets = _PRESETS

    preset: Literal["default", "paper"]
    search: Literal["two_level", "flat"]
    sink_rows: PositiveInt  # At least so many, where the budget has room. Never under 0.01% of the tokens.
    recent_rows: PositiveInt  # Likewise.
    lloyd_rounds: NonNegativeInt
    proxies: bool = True

    top_rows: Annotated[int, Field(ge=0, le=MAX_TOP_TOKENS)] = 9
    cluster_rank: PositiveInt = 16
    code_rank: PositiveInt = 32

    opening_sigmas: NonNegativeFloat = 3.0  # A cluster opens if a token so far above its mean would be worth reading.
    most_opened: Share = 0.6

    @model_validator(mode="after")
    def _no_setting_is_ignored(self) -> Self:
        for name in _UNUSED[self.search]:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"the {self.search} search has no {name}. Leave it out, or take the other preset")
        return self

    def in_use(self) -> dict[str, Any]:
        return self.model_dump(exclude=set(_UNUSED[self.search]))

    def unsupported_reason(self) -> str | None:
        """Why the Triton kernels can't run these settings, if they can't."""
        return None if (self.cluster_rank, self.code_rank) == (16, 32) else "the ranks are not 16 and 32"
