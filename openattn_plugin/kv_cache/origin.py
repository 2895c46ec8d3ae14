"""What made a cache's keys and values. With any other model they would give wrong answers."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt

from sparseattn_core.fingerprint import Fingerprint
from sparseattn_core.schema import Schema


class Rope(Schema):
    """The RoPE that keys were rotated with. Under dynamic scaling and LongRoPE it depends on `seq_len`."""

    frequencies: list[float]
    scaling: PositiveFloat
    seq_len: PositiveInt

    def is_close(self, other: "Rope", rtol: float = 1e-6, atol: float = 0.0) -> bool:
        ours, theirs = (torch.tensor([*rope.frequencies, rope.scaling], device="cpu") for rope in (self, other))
        return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol, atol)


@dataclass(frozen=True)
class Origin:
    fingerprint: Fingerprint
    model: str
    windows: tuple[int | None, ...]  # Each layer's sliding window.
    # The rest is known only for a cache that was indexed or loaded, since only that is meant to outlive a request.
    rope: Rope | None = None
    weights_digest: str | None = None
    stamp: Hashable | None = None  # The model's state in memory when the keys were last found to be that model's.
    rounding: float = 0.0  # The epsilon of the coarsest dtype that the keys have been through.
