"""The `generate()` calls in progress, which a forward step finds by its cache."""

import weakref
from dataclasses import dataclass
from typing import Any

from openattn_plugin.attention.metadata import Request
from openattn_plugin.attention.replay import Replayer


@dataclass
class Answer:
    request: Request
    replayer: Replayer | None
    eager_reason: str | None  # Why there is no replayer.


ANSWERS: weakref.WeakKeyDictionary[Any, Answer] = weakref.WeakKeyDictionary()
