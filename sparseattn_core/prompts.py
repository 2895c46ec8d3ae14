"""Prompt sets: text lines, JSON Lines, JSON, or a table."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from sparseattn_core.bundled import bundled_folder, find_file
from sparseattn_core.errors import InputError
from sparseattn_core.text import MAX_TEXT_BYTES, read_text, require_unicode

_FIELDS = ("prompt", "prompt_en", "prompts", "caption", "text")  # In order of preference.
_MOST_LINES, _MOST_PROMPTS, _MOST_CHARACTERS = 2_000_000, 100_000, 1_000_000
_MOST_TITLE_LINES = 100


def load_prompts(name_or_path: str | Path) -> list[str]:
    """The prompts of a file, whose suffix gives its format, or of a bundled set."""
    path = find_file(name_or_path, bundled_folder("configs") / "prompts", ".txt")
    text = read_text(path)
    _require_within(text.count("\n"), _MOST_LINES, "lines", path)
    match path.suffix.lower():
        case ".json":
            records = _records_of(_parse_json(text, path, 1), path) if text.strip() else []
            _require_within(len(records), _MOST_PROMPTS, "prompts", path)
            prompts = [_prompt_of(record, f"{path}, item {n}") for n, record in enumerate(records, 1)]
        case ".jsonl" | ".ndjson":
            lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
            _require_within(len(lines), _MOST_PROMPTS, "prompts", path)
            prompts = [_prompt_of(_parse_json(line, path, n), f"{path}, line {n}") for n, line in lines]
        case ".csv" | ".tsv":
            prompts = _table_column(io.StringIO(text).readlines(), path)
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


def _field_of(record: dict[str, Any], fields: tuple[str, ...] = _FIELDS) -> Any:
    folded = {name.strip().lower(): value for name, value in record.items()}
    return next((folded[field] for field in fields if field in folded), None)


def _records_of(values: Any, path: Path) -> list[Any]:
    """VBench 2's object is keyed by prompt, but cuts long keys short. So the prompts come from its values."""
    if isinstance(values, dict):
        values = list(values.values()) if all(isinstance(x, dict) for x in values.values()) else _field_of(values)
    if not isinstance(values, list):
        raise InputError(f"{path} must hold a JSON list of prompts, or an object whose values have a prompt field.")
    return values


def _prompt_of(record: Any, where: str) -> str:
    if isinstance(record, dict) and (record := _field_of(record)) is None:
        raise InputError(f"{where} has no prompt field. Name it one of: {', '.join(_FIELDS)}.")
    if not isinstance(record, str):
        raise InputError(f"{where}: a prompt must be a string, not {type(record).__name__}.")
    return record


def _table_column(lines: list[str], path: Path) -> list[str]:
    """The cells under the prompt heading. The header also settles the delimiter, which prompts may contain."""
    csv.field_size_limit(MAX_TEXT_BYTES)
    headers, first = [], next((n for n, line in enumerate(lines, 1) if line.strip(",;| \t\n")), 0)
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
        for rank, delimiter in enumerate("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = {cell.strip().lower(): n for n, cell in enumerate(cells) if cell.strip()}
            # Below the first line, "text" and "a sign, text, neon" are prompts.
            could_be_prompt = number > first and (len(names) == 1 or ", " in line)
            if (column := _field_of(names, _FIELDS[: 3 if could_be_prompt else None])) is not None:
                # A name that stands alone, and "Prompts" above all, is a title if a better header follows.
                rating = len(names) == 1, "prompts" in names, number, rank
                headers.append((rating, number, delimiter, column, max(names.values()) + 1))
    if not headers:
        raise InputError(f"{path} has no prompt column. Name it one of: {', '.join(_FIELDS)}.")
    _, number, delimiter, column, width = min(headers)
    rows = _rows(lines[number:], delimiter, path, number)
    if start := next((start for start, row in rows if "".join(row[width:]).strip()), None):
        raise InputError(
            f"{path}, line {start}, has more cells than the header on line {number}. Quote a prompt that has "
            f"{delimiter!r}, or mend the header."
        )
    return [row[column] for _, row in rows if column < len(row)]


def _rows(lines: list[str], delimiter: str, path: Path, lines_before: int) -> list[tuple[int, list[str]]]:
    """Each with its line number. Spreadsheets quote a TSV's cells, and most other programs leave quotes as text."""
    reader, rows, start = (
        csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True),
        [],
        lines_before + 1,
    )
    try:
        for row in reader:
            if any("\t" in cell and "\n" in cell for cell in row) and delimiter == "\t":
                raise csv.Error  # A lone quote has swallowed whole rows.
            rows.append((start, row))
            start = lines_before + reader.line_num + 1
    except csv.Error:
        if delimiter == "\t":
            return list(enumerate((line.split("\t") for line in lines), lines_before + 1))
        raise InputError(
            f"{path}, line {start}, has a stray quote. Quote the whole prompt, and double its own."
        ) from None
    return rows
