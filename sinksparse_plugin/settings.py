"""The method's settings, and the presets that name sets of them."""

from typing import Any, Literal, Self

from sinksparse_plugin.ops.pattern import Pattern
from sparseattn_core.errors import InputError

Preset = Literal["default", "paper"]

_PRESETS: dict[str, dict[str, Any]] = {
    "paper": {"block_size": 128, "compensation": "paper"},
    "default": {"block_size": 128, "compensation": "disjoint"},
}


class Settings(Pattern):
    """Everything that calibration and inference must agree on. A masks file records it."""

    preset: Preset

    @classmethod
    def from_preset(cls, preset: str = "default", **overrides: Any) -> Self:
        if preset not in _PRESETS:
            raise InputError(f"preset must be one of {', '.join(_PRESETS)}, not {preset!r}.")
        values = {"preset": preset, **_PRESETS[preset], **overrides}
        # Four groups to a block: with blocks of 128, the pooled branch is 3% of dense attention's work.
        quarter = max(values["block_size"] // 4, 1) if isinstance(values["block_size"], int) else 1
        return cls.parse({"group_size": quarter, **values}, "Settings")
