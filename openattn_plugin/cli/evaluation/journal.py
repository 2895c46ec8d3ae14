"""Finished measurements, kept as they come, so that an interrupted run resumes and a larger one reuses them."""

import hashlib
import json
from pathlib import Path
from typing import Any

from sparseattn_core.errors import InputError
from sparseattn_core.outputs import whole_file
from sparseattn_core.paths import expanded
from sparseattn_core.text import read_text


class Journal:
    """One file for each measurement, named by a hash of all that it depends on. So none is ever used for another."""

    def __init__(self, folder: Path, setup: Any) -> None:
        self._folder, self._setup = expanded(folder), setup

    def _path(self, key: Any) -> Path:
        return self._folder / f"{hashlib.sha256(json.dumps([self._setup, key]).encode()).hexdigest()[:32]}.json"

    def get(self, key: Any) -> Any:
        """None if it has not been measured, or if its file is damaged."""
        path = self._path(key)
        try:
            record = json.loads(read_text(path))
        except (InputError, json.JSONDecodeError):
            return None
        return record["result"] if isinstance(record, dict) and record.keys() == {"result"} else None

    def put(self, key: Any, result: Any) -> None:
        with whole_file(self._path(key)) as draft:
            draft.write_text(json.dumps({"result": result}), encoding="utf-8")
