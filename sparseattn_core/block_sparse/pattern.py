"""How hybrid attention treats the keys that a mask leaves out."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from sparseattn_core.schema import Schema

Compensation = Literal["paper", "disjoint", "none"]
_Size = Annotated[int, Field(gt=0, le=2**16)]


class Pattern(Schema):
    """`compensation` pools every key ("paper"), only the keys of blocks left out ("disjoint"), or none."""

    block_size: _Size
    group_size: _Size
    compensation: Compensation
    int8_qk: bool = False  # Queries and keys are multiplied in 8 bits.

    @model_validator(mode="after")
    def _groups_lie_within_blocks(self) -> Self:
        if self.compensation == "disjoint" and self.block_size % self.group_size:
            raise ValueError(f"group_size {self.group_size} must divide block_size {self.block_size}")
        return self
