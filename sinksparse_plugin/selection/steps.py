"""The choice between the two forms of run-time selection's steps."""

from typing import Any

from sinksparse_plugin.selection import reference
from sparseattn_core.backends import Backend


def steps_for(backend: Backend) -> Any:
    """`reference`, or the module that has its functions as kernels."""
    if backend != "triton":
        return reference
    from sinksparse_plugin.kernels import selection

    return selection
