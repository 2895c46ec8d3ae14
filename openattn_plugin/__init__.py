"""OpenAttention for transformers: decoding reads a few rows of the KV cache, and cluster proxies stand for the rest."""

import lazy_loader

# The names in __init__.pyi load on first use, so that `openattn --help` doesn't wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
