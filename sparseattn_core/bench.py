"""Running and printing the parts of a `bench` command."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from sparseattn_core.cli import print_records, progress_bars, say


class Part(NamedTuple):
    title: str
    cases: Sequence[Any]
    measure: Callable[[Any], Any]  # From a case to a dataclass.
    row: Callable[[Any], dict[str, str]]


def lines(values: dict[str, float], form: str) -> str:
    """A cell with a line for each value."""
    return "\n".join(f"{name}: {form.format(value)}" for name, value in values.items())


def run_parts(parts: dict[str, Part], chosen: str, heading: str, context: dict[str, Any], as_json: bool) -> None:
    """Run one part, or "all". Each table is printed as soon as it is measured, and JSON at the end, after `context`."""
    results = dict(context)
    if not as_json:
        say(heading)
    for key in parts if chosen == "all" else [chosen]:
        title, cases, measure, row = parts[key]
        with progress_bars() as bars:
            timings = [measure(case) for case in bars.track(cases, description=title)]
        results[key] = list(map(asdict, timings))
        if not as_json:
            print_records(title, map(row, timings))
    if as_json:
        say(json.dumps(results, indent=2))
