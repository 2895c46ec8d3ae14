"""What the records that a layer keeps from step to step have in common."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclasses.dataclass
class PerSequence:
    """A record whose tensors and tuples all have one item for each slot, along their first axis."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def select(self, slots: list[int]) -> Self:
        """A copy with these slots, in this order."""
        return self._with_slots(slots, lambda tensor: tensor[slots])

    def of_slot(self, slot: int) -> Self:
        """One slot alone. Its tensors are views of these."""
        return self._with_slots([slot], lambda tensor: tensor[slot, None])

    def _with_slots(self, slots: list[int], take: Callable[[Tensor], Tensor]) -> Self:
        changes: dict[str, Any] = {name: take(tensor) for name, tensor in self.tensors().items()}
        for name, value in vars(self).items():
            if isinstance(value, PerSequence):
                changes[name] = value._with_slots(slots, take)
            elif isinstance(value, tuple):
                changes[name] = tuple(value[slot] for slot in slots)
        return dataclasses.replace(self, **changes)

    def put(self, slot: int, single: Self) -> None:
        """Overwrite a slot's tensors with those of a record of one slot. An axis grows if that needs it to."""
        for field in dataclasses.fields(self):
            if isinstance(new := getattr(single, field.name), Tensor):
                held, fill = getattr(self, field.name), field.metadata.get("fill", 0)
                shape = list(map(max, held.shape[1:], new.shape[1:]))
                setattr(self, field.name, held := _padded_to(held, shape, fill))
                held[slot] = _padded_to(new, shape, fill)[0]


def _padded_to(tensor: Tensor, shape: list[int], fill: int) -> Tensor:
    growth = [size - held for size, held in zip(shape, tensor.shape[1:], strict=True)]
    return F.pad(tensor, [n for more in reversed(growth) for n in (0, more)], value=fill) if any(growth) else tensor


@contextmanager
def persistent_tensors(device: torch.device) -> Iterator[None]:
    """Tensors made in here keep their dtype and can be updated later, whatever mode the caller is in now or then."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
