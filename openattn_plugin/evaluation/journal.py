"""Finished measurements, kept as they come, so that an interrupted run resumes and a larger one reuses them."""

import hashlib
import json
from pathlib import Path
from typing import Any

from sparseattn_core.errors import InputError
from sparseattn_core.outputs import whole_file
from sparseattn_core.text import read_text


class Journal:
    """One file for each measurement, named by a hash of all that it depends on. So none is ever used for another."""

    def __init__(self, folder: Path, setup: Any) -> None:
        self._folder, self._setup = folder.expanduser(), setup

    def _path(self, key: Any) -> Path:
        return self._folder / f"{hashlib.sha256(json.dumps([self._setup, key]).encode()).hexdigest()[:32]}.json"

    def get(self, key: Any) -> Any:
        if not (path := self._path(key)).exists():
            return None
        try:
            return json.loads(read_text(path))
        except json.JSONDecodeError:
            raise InputError(f"{path} is damaged. Delete it, and it will be measured again.") from None

    def put(self, key: Any, result: Any) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with whole_file(self._path(key)) as draft:
            draft.write_text(json.dumps(result), encoding="utf-8")
