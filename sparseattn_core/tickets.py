"""Passing a Python object through `torch.compile` to a custom operator.

A ticket is a CPU tensor with a number in it. The compiler sees only a tensor, so one compiled graph serves every layer,
and the operator looks the object up when it runs.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_HOLDERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def issue_ticket(holder: Any) -> Tensor:
    """The ticket does not keep its holder alive."""
    _HOLDERS[number := next(_NUMBERS)] = holder
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


def holder_of(ticket: Tensor) -> Any:
    return _HOLDERS[int(ticket)]
