"""Users' text files."""

import json
from pathlib import Path

from sparseattn_core.errors import InputError

MAX_TEXT_BYTES = 64 * 2**20


def read_text(path: Path) -> str:
    """A UTF-8, UTF-16 or UTF-32 file, without its byte-order mark and with Unix line ends."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
        if len(data) > MAX_TEXT_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_TEXT_BYTES // 2**20} MiB for a text file.")
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text (byte {error.start}). Save it as UTF-8.") from None
