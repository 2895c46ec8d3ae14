"""Users' paths."""

import os
from pathlib import Path


def expanded(path: str | Path) -> Path:
    """With its home folder spelt out. `Path.expanduser` would raise on a name such as `~draft`."""
    return Path(os.path.expanduser(path))
