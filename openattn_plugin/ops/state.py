"""What the records that a layer keeps from step to step have in common."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor


@dataclasses.dataclass
class PerSequence:
    """A record whose tensors all have the batch as their first axis."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def select(self, sequences: Tensor) -> Self:
        chosen = {name: tensor[sequences.to(tensor.device)] for name, tensor in self.tensors().items()}
        return dataclasses.replace(self, **chosen)


@contextmanager
def lasting(device: torch.device) -> Iterator[None]:
    """Tensors made in here keep their dtype and can be updated later, whatever mode the caller is in now or then."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
