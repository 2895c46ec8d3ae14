"""How hybrid attention treats the keys that a mask leaves out, and in how many bits it multiplies."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from sparseattn_core.schema import Schema

Compensation = Literal["paper", "disjoint", "none"]
Precision = Literal["auto", "16bit", "8bit"]
_Size = Annotated[int, Field(gt=0, le=2**16)]


class Pattern(Schema):
    """`compensation` pools every key ("paper"), only the keys of blocks left out ("disjoint"), or none."""

    block_size: _Size
    group_size: _Size
    compensation: Compensation
    int8_qk: bool = False  # Queries and keys are multiplied in 8 bits. "auto" then leaves the values in 16.
    precision: Precision = "16bit"  # Of both products. Files that lack it were used in 16 bits.

    @property
    def rounds_keys(self) -> bool:
        return self.int8_qk or self.rounds_values

    @property
    def rounds_values(self) -> bool:
        return self.precision == "8bit"

    def rounding(self) -> dict[str, Any]:
        """The one option of `apply` and of the operators that rounds as this does."""
        return {"int8_qk": True} if self.int8_qk and not self.rounds_values else {"precision": self.precision}

    @property
    def bits(self) -> str:
        """In words."""
        return "int8 QK" if self.int8_qk and not self.rounds_values else self.precision

    @model_validator(mode="after")
    def _groups_lie_within_blocks(self) -> Self:
        if self.compensation == "disjoint" and self.block_size % self.group_size:
            raise ValueError(f"group_size {self.group_size} must divide block_size {self.block_size}")
        return self
