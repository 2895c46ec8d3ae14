"""Prompt sets: text lines, JSON Lines, a JSON list, or a table."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from sparseattn_core.bundled import bundled_folder, find_file
from sparseattn_core.errors import InputError
from sparseattn_core.text import MAX_TEXT_BYTES, read_text, require_unicode

_SURE_FIELDS: tuple[str, ...] = ("prompt", "prompt_en", "prompts")  # No prompt would have these between commas.
_FIELDS = (*_SURE_FIELDS, "caption", "text")  # In order of preference.
_MOST_LINES, _MOST_PROMPTS, _MOST_CHARACTERS = 2_000_000, 100_000, 1_000_000
_MOST_LINES_BEFORE_A_HEADER = 100
_NO_FIELD = f"Name it one of: {', '.join(_FIELDS)}."


def load_prompts(name_or_path: str | Path) -> list[str]:
    """The prompts of a file, whose suffix gives its format, or of a bundled set."""
    path = find_file(name_or_path, bundled_folder("configs") / "prompts", ".txt")
    text = read_text(path)
    _require_within(text.count("\n"), _MOST_LINES, "lines", path)
    match path.suffix.lower():
        case ".json":
            records = _parse_json(text, path, 1) if text.strip() else []
            if not isinstance(records, list):
                raise InputError(f"{path} must hold a JSON list of prompts.")
            _require_within(len(records), _MOST_PROMPTS, "prompts", path)
            prompts = [_prompt_of(record, f"{path}, item {n}") for n, record in enumerate(records, 1)]
        case ".jsonl" | ".ndjson":
            lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
            _require_within(len(lines), _MOST_PROMPTS, "prompts", path)
            prompts = [_prompt_of(_parse_json(line, path, n), f"{path}, line {n}") for n, line in lines]
        case ".csv" | ".tsv":
            prompts = _table_column(text, path)
        case _:
            prompts = text.split("\n")
    prompts = [prompt.strip() for prompt in prompts if prompt.strip()]
    if not prompts:
        raise InputError(f"{path} holds no prompts. Add at least one.")
    _require_within(len(prompts), _MOST_PROMPTS, "prompts", path)
    _require_within(max(map(len, prompts)), _MOST_CHARACTERS, "characters in a prompt", path)
    require_unicode("\n".join(prompts), str(path))
    return prompts


def _require_within(count: int, limit: int, what: str, path: Path) -> None:
    if count > limit:
        raise InputError(f"{path} has {count:,} {what}, and the limit is {limit:,}. Give fewer.")


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {first_line + error.lineno - 1}, is not JSON: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path} has a number too long, or lists nested too deeply, to be prompts.") from None


def _prompt_position(names: list[str], fields: tuple[str, ...] = _FIELDS) -> int | None:
    folded = [name.strip().lower() for name in names]
    return next((folded.index(field) for field in fields if field in folded), None)


def _prompt_of(record: Any, where: str) -> str:
    if isinstance(record, dict):
        position = _prompt_position(list(record))
        if position is None:
            raise InputError(f"{where} has no prompt field. {_NO_FIELD}")
        record = list(record.values())[position]
    if not isinstance(record, str):
        raise InputError(f"{where}: a prompt must be a string, not {type(record).__name__}.")
    return record


def _table_column(text: str, path: Path) -> list[str]:
    """The cells under the prompt heading. The header row also settles the delimiter, which prompts may contain."""
    csv.field_size_limit(MAX_TEXT_BYTES)
    lines, fields = io.StringIO(text), _FIELDS
    for header_line, line in enumerate(islice(lines, _MOST_LINES_BEFORE_A_HEADER), 1):
        for delimiter in ",;\t|":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if (position := _prompt_position(header, fields)) is not None:
                rows = _rows(lines, delimiter, len(header), path, header_line)
                return [row[position] for row in rows if position < len(row)]
        if line.strip(",;| \t\n") and not line.startswith("sep="):  # A title, or a prompt of a table with no header.
            fields = _SURE_FIELDS
    raise InputError(f"{path} has no prompt column. {_NO_FIELD}")


def _rows(lines: Iterable[str], delimiter: str, width: int, path: Path, lines_before: int) -> Iterator[list[str]]:
    rows, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), lines_before + 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row[width:]):
                raise InputError(f"{path}, line {start}, has too many cells. Quote a prompt that has {delimiter!r}.")
            yield row
            start = lines_before + rows.line_num + 1
    except csv.Error:
        raise InputError(
            f"{path}, line {start}, has a stray quote. Quote the whole prompt, and double its own."
        ) from None
