"""Dependent launch: from Hopper on, a kernel starts while the one before it runs, and waits only to read its results.

Each kernel lets the next start only after its own wait. So before `wait_for_previous`, a program may read all but the
previous kernel's results, and must not write what that kernel uses. It reads as volatile what an earlier kernel has
both read and changed, since the L1 cache may still hold the old value.
"""

import triton
import triton.language as tl


def chained() -> dict[str, bool]:
    """The options of a launch that may start early."""
    runtime = triton.knobs.runtime
    if runtime.interpret:
        return {"CHAINED": False}
    architecture = (runtime.override_arch or "").removeprefix("sm")
    is_able = int(architecture or triton.runtime.driver.active.get_current_target().arch) >= 90
    return {"CHAINED": is_able, "launch_pdl": is_able}


@triton.jit
def wait_for_previous(CHAINED: tl.constexpr):
    if CHAINED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
