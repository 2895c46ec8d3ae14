"""Which dtype arithmetic is done in."""

import torch
from torch import Tensor


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(wide_dtype(x))


def product_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """That of a matrix product of `dtype` tensors, which autocast may lower. It leaves float64 alone."""
    is_cast = dtype != torch.float64 and device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_cast else dtype
