"""Programmatic dependent launch (PDL): from Hopper on, a kernel can start while the one before it still runs.

Each kernel lets the next start only after its wait. So before `wait_for_previous`, a program may read all but the
previous kernel's results, and must not write what that kernel uses. It reads as volatile what an earlier kernel has
both read and changed, since the L1 cache may still hold the old value.
"""

import triton
import triton.language as tl


def pdl_options() -> dict[str, bool]:
    """The options of a launch that may start early."""
    runtime = triton.knobs.runtime
    if runtime.interpret:
        return {"USE_PDL": False}
    architecture = (runtime.override_arch or "").removeprefix("sm")
    has_pdl = int(architecture or triton.runtime.driver.active.get_current_target().arch) >= 90
    return {"USE_PDL": has_pdl, "launch_pdl": has_pdl}


@triton.jit
def wait_for_previous(USE_PDL: tl.constexpr):
    if USE_PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
