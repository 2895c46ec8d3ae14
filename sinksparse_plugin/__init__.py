"""Sink-Sparse attention for diffusers: some blocks exactly, and pooled keys and values for the rest."""

import lazy_loader

from sinksparse_plugin.integrations.diffusers.processor_access import add_where_missing

# The names in __init__.pyi load on first use, so that `sinksparse --help` doesn't wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
add_where_missing()
