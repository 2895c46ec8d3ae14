"""Keeping compiled blocks eager while they are watched, since no graph could hold a watcher."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_LOCK, _STANCE = threading.Lock(), ExitStack()
_holders = 0


@contextmanager
def eager() -> Iterator[None]:
    """The compiler's stance is the whole process's, so the last to leave restores it, in whatever order they leave."""
    global _holders
    with _LOCK:
        if not _holders:
            _STANCE.enter_context(torch.compiler.set_stance("force_eager"))
        _holders += 1
    try:
        yield
    finally:
        with _LOCK:
            _holders -= 1
            if not _holders:
                _STANCE.close()
