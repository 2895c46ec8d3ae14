"""The method's settings, and the presets that name sets of them."""

from typing import Any, Literal, Self

from sinksparse_plugin.ops.pattern import Pattern
from sparseattn_core.errors import InputError

Preset = Literal["default", "paper"]

_PRESETS: dict[str, dict[str, Any]] = {
    "paper": {"block_size": 128, "group_size": 16, "compensation": "paper"},
    "default": {"block_size": 128, "group_size": 16, "compensation": "disjoint"},
}


class Settings(Pattern):
    """Everything that calibration and inference must agree on. A masks file records it."""

    preset: Preset

    @classmethod
    def from_preset(cls, preset: str = "default", **overrides: Any) -> Self:
        if preset not in _PRESETS:
            raise InputError(f"preset must be one of {', '.join(_PRESETS)}, not {preset!r}.")
        return cls.parse({"preset": preset, **_PRESETS[preset], **overrides}, "Settings")
