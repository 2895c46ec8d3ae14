"""Validation of settings, recipes and file headers, with one-line errors."""

from numbers import Real
from typing import Annotated, Any, ClassVar, Self

import pydantic

from sparseattn_core.errors import InputError

Share = Annotated[float, pydantic.Field(gt=0, le=1)]


class Schema(pydantic.BaseModel):
    """An immutable record that refuses unknown keys."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _true_is_no_number(cls, value: Any, validate: pydantic.ValidatorFunctionWrapHandler) -> Any:
        result = validate(value)
        pairs = zip(value, result, strict=False) if isinstance(value, list | tuple) else [(value, result)]
        if any(isinstance(before, bool) and not isinstance(after, bool) for before, after in pairs):
            raise ValueError("it must be a number, not true or false")
        return result

    @classmethod
    def parse(cls, values: Any, source: str, error: type[InputError] = InputError) -> Self:
        """Validate `values`. An error names `source` and the first key at fault."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as invalid:
            # A misspelt key also makes the right one missing; the misspelling is the cause.
            first = min(invalid.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            key, message = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
            if first["type"] == "extra_forbidden":
                known = f"; the keys are {', '.join(cls.model_fields)}" if len(first["loc"]) == 1 else ""
                raise error(f"{source}: unknown key {key!r}{known}.") from None
            raise error(f"{source}: {key + ': ' if key else ''}{message}.") from None


class PresetSchema(Schema):
    """A method's settings. A preset is a named set of their values."""

    presets: ClassVar[dict[str, dict[str, Any]]]

    @classmethod
    def from_preset(cls, preset: str = "default", **overrides: Any) -> Self:
        if preset not in cls.presets:
            raise InputError(f"preset must be one of {', '.join(cls.presets)}, not {preset!r}.")
        return cls.parse({"preset": preset, **cls.presets[preset], **overrides}, "Settings")


def require_share(name: str, value: float) -> None:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < value <= 1:
        raise InputError(f"{name} must be above 0 and at most 1, not {value!r}.")
