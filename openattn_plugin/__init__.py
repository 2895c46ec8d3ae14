"""OpenAttention for transformers: decoding reads a few tokens of the KV cache, and proxies stand for the rest."""

import lazy_loader

from openattn_plugin.integrations.transformers.registration import register

# The names in __init__.pyi load on first use, so that `openattn --help` doesn't wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
register()
