"""Choosing a device and a dtype, and timing work on it."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import torch

from sparseattn_core.errors import InputError

KeyT = TypeVar("KeyT")
ResultT = TypeVar("ResultT")


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {name!r} can't be used: {str(error).splitlines()[0]}") from None


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """A recipe's dtype, except on a CPU, where most 16-bit arithmetic is far slower than float32."""
    return torch.float32 if device.type == "cpu" else getattr(torch, name)


def chunk_rows(elements_in_a_row: int, device: torch.device) -> int:
    """How many to take at once, so that temporaries stay within a CPU's cache, or are enough to keep a GPU busy."""
    return max((2**20 if device.type == "cpu" else 2**25) // elements_in_a_row, 1)


def describe(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    return f"{name}, torch {torch.__version__}"


def timed(work: Callable[[], ResultT], device: torch.device) -> tuple[ResultT, float]:
    """The result, and the seconds from the first launch until the device is idle."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    result = work()
    synchronize(device)
    return result, time.perf_counter() - start


def median_seconds(
    contenders: Mapping[KeyT, Callable[[], object]],
    device: torch.device,
    rounds: int,
    calls: int = 1,
    before_round: Callable[[], None] = lambda: None,
) -> dict[KeyT, float]:
    """Median seconds for one call of each, after a warm-up. They take turns, so that drifting clocks favour none."""

    def repeat(work: Callable[[], object]) -> None:
        for _ in range(calls):
            work()

    def one_round() -> list[float]:
        before_round()
        return [timed(partial(repeat, work), device)[1] / calls for work in contenders.values()]

    samples = [one_round() for _ in range(1 + rounds)][1:]
    return dict(zip(contenders, map(statistics.median, zip(*samples, strict=True)), strict=True))


def require_close(found: torch.Tensor, expected: torch.Tensor, what: str, tolerance: float = 0.03) -> float:
    """The relative error. One beyond rounding stops a benchmark, since a wrong result has no speed."""
    error = ((found.float() - expected.float()).norm() / expected.float().norm()).item()
    if not error < tolerance:
        raise RuntimeError(f"{what} is off by {error:.1e} of its reference, so it was not timed.")
    return error


def extra_gigabytes(work: Callable[[], object], device: torch.device) -> float:
    """The most GPU memory that `work` holds at once, beyond what is allocated before it."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return (torch.cuda.max_memory_allocated(device) - before) / 1e9
