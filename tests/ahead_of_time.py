"""Compiling the kernels for a GPU that isn't there. The interpreter accepts much that the compiler doesn't."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

# Shared memory for one program, from the CUDA programming guide's table of compute capabilities.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
# Compiling is slow, so `make test` leaves the cards that are most like others to `make test-newest`.
CAPABILITIES = [pytest.param(x, marks=[pytest.mark.similar_card] * (x not in (90, 120))) for x in SHARED_BYTES]
_PRODUCTS = {"tcgen05": "tcgen05.mma", "wgmma": "wgmma.mma_async", "mma": "mma.sync"}


@contextmanager
def compiling_for(capability):
    """Turns every launch into a compilation, and yields the list of compiled kernels."""
    import triton
    from triton.backends.compiler import GPUTarget

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
        )
    )
    kernels, run = [], triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(run(self, *args, warmup=True, **kwargs))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield kernels


def kernels_defined_in(*packages):
    files = (file for package in packages for file in (Path(__file__).parents[1] / package).glob("**/kernels/**/*.py"))
    return {name for file in files for name in re.findall(r"def (\w+_kernel)\(", file.read_text(encoding="utf-8"))}


def summary(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "products": next((name for name, mark in _PRODUCTS.items() if mark in ptx), None),
        "multiplies_fp8": bool(re.search(r"mma\S*\.(e4m3|kind::f8f6f4)", ptx)),
        "waits_for_previous": "griddepcontrol.wait" in ptx,
        "starts_early": kernel.metadata.launch_pdl,
    }


def compiled_kernels(module, capability):
    """Compiles what `module.launch_all(capability)` launches, in a process that doesn't interpret."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DEFAULT_FP_FUSION"] = "0"  # So that a kernel has it only if it asks.
    command = [sys.executable, "-m", "tests.ahead_of_time", module, str(capability)]
    return json.loads(subprocess.check_output(command, env=environment), object_hook=lambda x: SimpleNamespace(**x))


if __name__ == "__main__":
    import importlib

    with compiling_for(int(sys.argv[2])) as compiled:
        importlib.import_module(sys.argv[1]).launch_all(int(sys.argv[2]))
    assert all(kernel.metadata.enable_fp_fusion for kernel in compiled)
    print(json.dumps(list(map(summary, compiled))))
