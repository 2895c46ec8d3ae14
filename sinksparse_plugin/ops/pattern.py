"""How hybrid attention treats the keys that a mask leaves out."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from sinksparse_plugin.ops.blocks import block_obstacle
from sparseattn_core.schema import Schema

Compensation = Literal["paper", "disjoint", "none"]


class Pattern(Schema):
    """`compensation` pools every key ("paper"), only the keys of blocks left out ("disjoint"), or none."""

    block_size: PositiveInt
    group_size: PositiveInt
    compensation: Compensation

    @model_validator(mode="after")
    def _groups_lie_within_blocks(self) -> Self:
        if self.compensation == "disjoint" and self.block_size % self.group_size:
            raise ValueError(f"group_size {self.group_size} must divide block_size {self.block_size}")
        return self

    def kernel_obstacle(self) -> str | None:
        """Why the Triton kernels can't run this pattern, if they can't."""
        if self.compensation != "none" and 128 % self.group_size:
            return f"the group size is {self.group_size}, not a power of two up to 128"
        return block_obstacle(self.block_size)
