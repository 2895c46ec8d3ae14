"""How kernels are compiled and launched."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from torch import Tensor

_MAX_REMEMBERED = 256
_REHEARSED: set[Hashable] = set()
IS_REHEARSAL = ContextVar("is_rehearsal", default=False)


def cdiv(dividend: int, divisor: int) -> int:
    """For the host. `triton.cdiv` takes a hundred times as long."""
    return -(-dividend // divisor)


def with_fp_fusion(kernel: Any) -> Any:
    """Decorates a Triton kernel, so that its launches ask for fused multiply-adds. Triton 3.9 wants to be asked."""

    def run(*args: Any, **kwargs: Any) -> Any:
        return type(kernel).run(kernel, *args, enable_fp_fusion=True, **kwargs)

    kernel.run = run
    return kernel


def with_fast_launch(kernel: Any) -> Any:
    """`with_fp_fusion`, for a kernel that is launched again and again with the same sizes and outside CUDA graphs.

    Triton takes longer to find the compiled kernel for its arguments than to launch it, and longer than most of these
    kernels run. So a launch that repeats an earlier one, but for its tensors' addresses, reuses what Triton found.
    """
    find_and_run = with_fp_fusion(kernel).run
    found: dict[Hashable, tuple[Any, list[Any]]] = {}

    def run(*args: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> Any:
        if IS_REHEARSAL.get():
            return find_and_run(*args, grid=grid, warmup=True, **kwargs)
        key = *map(_kind, args), *kwargs.items()
        if (known := found.get(key)) and not warmup:
            known[0][(*grid, 1, 1)](*args, *known[1])
            return known[0]
        if compiled := find_and_run(*args, grid=grid, warmup=warmup, **kwargs):  # The interpreter compiles nothing.
            if len(found) >= _MAX_REMEMBERED:
                found.clear()
            found[key] = compiled, [kwargs[name] for name in kernel.arg_names[len(args) :]]
        return compiled

    kernel.run = run
    return kernel


def rehearse(work: Callable[[], object], kind: Hashable = None) -> None:
    """Compile the kernels that `work` launches side by side, where its first run would compile one after another.

    No `with_fast_launch` kernel runs, so `work` must neither index with their results nor keep them. Each `kind` of
    work is rehearsed once.
    """
    if kind is not None and kind in _REHEARSED:
        return
    import triton

    _REHEARSED.add(kind)
    token = IS_REHEARSAL.set(True)
    try:  # Whatever fails here fails again in the real run, which knows what to do about it.
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True), suppress(Exception):
            work()
    finally:
        IS_REHEARSAL.reset(token)


def _kind(argument: Any) -> tuple[Any, ...]:
    """All of an argument that a compiled kernel can depend on."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.get_device(), argument.data_ptr() % 16
    if hasattr(argument, "block_shape"):  # A tensor descriptor.
        return argument.base.dtype, *argument.block_shape
    return type(argument), argument
