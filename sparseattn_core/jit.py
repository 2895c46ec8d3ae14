"""The options that every kernel is compiled with."""

from typing import Any


def with_fp_fusion(kernel: Any) -> Any:
    """Decorates a Triton kernel, so that its launches ask for fused multiply-adds. Triton 3.9 wants to be asked."""

    def run(*args: Any, **kwargs: Any) -> Any:
        return type(kernel).run(kernel, *args, enable_fp_fusion=True, **kwargs)

    kernel.run = run
    return kernel
