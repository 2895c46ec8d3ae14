"""Users' text files."""

import json
from pathlib import Path

from sparseattn_core.errors import InputError
from sparseattn_core.paths import expanded

MAX_TEXT_BYTES = 64 * 2**20


def read_text(path: Path, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """A UTF-8, UTF-16 or UTF-32 file, without its byte-order mark and with Unix line ends."""
    try:
        with expanded(path).open("rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise InputError(f"{path} is over the limit of {most_bytes:,} bytes for such a file.")
        text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
        return text.replace("\n\ufeff", "\n")  # Files that were joined keep their marks.
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text (byte {error.start}). Save it as UTF-8.") from None


def require_unicode(text: str, where: str) -> None:
    """Half of an emoji in JSON, or a shell in another encoding, gives a string that no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{where} has a broken character after {text[: error.start][-30:]!r}. Retype it.") from None
