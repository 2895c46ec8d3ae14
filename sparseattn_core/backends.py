"""The choice between the Triton kernels and the PyTorch path."""

import importlib.util
import os
from typing import TYPE_CHECKING, Literal, get_args

from sparseattn_core.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Backend = Literal["auto", "triton", "torch"]
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def require_backend(backend: str) -> None:
    if backend not in get_args(Backend):
        raise InputError(f"backend must be one of {', '.join(get_args(Backend))}, not {backend!r}.")


def can_compile(device: "torch.device") -> bool:
    """Whether `torch.compile` can make kernels for this GPU."""
    import torch

    return device.type == "cuda" and _HAS_TRITON and torch.cuda.get_device_capability(device) >= (7, 0)


def choose_backend(
    requested: Backend,
    *tensors: "Tensor",
    unsupported_reason: str | None = None,
    head_dims: tuple[int, ...] = (64, 128),
) -> tuple[Backend, str | None]:
    """The back end for tensors whose last axis is the head size, and why it isn't Triton, if it isn't.

    `unsupported_reason` is the caller's own reason that its kernels can't run.
    """
    require_backend(requested)
    if requested == "torch":
        return "torch", "it was asked for"
    reason = _unsupported_reason(tensors, head_dims, may_interpret=requested == "triton") or unsupported_reason
    if reason and requested == "triton":
        raise UnsupportedError(f"The Triton kernels can't run: {reason}. Use backend='auto'.")
    return ("torch", reason) if reason else ("triton", None)


def _unsupported_reason(tensors: "tuple[Tensor, ...]", head_dims: tuple[int, ...], may_interpret: bool) -> str | None:
    import torch  # Not at the top, so that the commands can name `Backend` and still start quickly.

    first = tensors[0]
    if not (may_interpret and os.environ.get("TRITON_INTERPRET") == "1"):
        if not first.is_cuda:
            return f"the device is {first.device.type}"
        if torch.version.hip or torch.cuda.get_device_capability(first.device) < (8, 0):
            return "the GPU is not an NVIDIA Ampere or later"
    if not _HAS_TRITON:
        return "Triton is not installed"
    if first.dtype not in (torch.float16, torch.bfloat16):
        return f"the dtype is {str(first.dtype).removeprefix('torch.')}, not a 16-bit one"
    if first.shape[-1] not in head_dims:
        return f"the head size is {first.shape[-1]}, not {' or '.join(map(str, head_dims))}"
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "gradients are required"
    return None
