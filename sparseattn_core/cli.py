"""What the two commands share: options, progress, tables and error reporting. It imports no torch."""

import io
import re
import signal
import sys
from collections.abc import Iterable
from typing import Annotated, TextIO

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from sparseattn_core.backends import Backend
from sparseattn_core.errors import InputError

ModelOption = Annotated[str | None, typer.Option(help="A Hub id, a folder, or an embedded model's name.")]
ConfigOption = Annotated[str | None, typer.Option(help="A recipe's name, or a YAML file.")]
PromptsOption = Annotated[str | None, typer.Option(help="A text, JSON, CSV or TSV file. Default: the recipe's.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace an existing output file.")]
DeviceOption = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. Default: the accelerator, if any.")]
BackendOption = Annotated[Backend, typer.Option(help="auto runs the Triton kernels wherever they can run.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def make_app(description: str) -> typer.Typer:
    return typer.Typer(help=description, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def run_app(app: typer.Typer) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A finished answer is not lost to a terminal that lacks its letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    # By default SIGTERM ends Python at once, and would leave a half-written file's scratch folder behind.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app()
    except InputError as error:
        print(f"Error: {_printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, before)


def _printable(text: str) -> str:
    """Text from users, files and models must not drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def say(text: object, file: TextIO | None = None) -> None:
    print(_printable(str(text)), file=file, flush=True)


def print_records(title: str, records: Iterable[dict[str, str]]) -> None:
    """A table with one row for each record, or nothing if there are none."""
    if rows := list(records):
        table = Table(*rows[0], title=title, title_justify="left")
        for row in rows:
            table.add_row(*map(_printable, row.values()))
        Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 200).print(table)


def progress_bars(transient: bool = False) -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), redirect_stdout=False, transient=transient)
