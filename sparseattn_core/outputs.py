"""Output files that are written whole or not at all, and never with wider permissions than they had."""

import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from sparseattn_core.errors import InputError, WriteError
from sparseattn_core.paths import expanded

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_SCRATCH_PREFIX = ".sparseattn-scratch-"
_OWNER_ONLY = 0o600


def require_suffix(path: Path, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"The name of the output, {path}, must end in one of: {', '.join(suffixes)}.")


def prepare_output(path: Path, overwrite: bool, *inputs: str | Path) -> None:
    """Make the folder and prove that the file can be written, so that long work isn't done in vain."""
    path = expanded(path)
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file.")
        if path.resolve() in (expanded(source).resolve() for source in inputs):
            raise InputError(f"{path} is an input too, and would be lost. Choose another name.")
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists. Choose another name, or pass --force (overwrite=True in Python).")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}. Choose another folder.") from None


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A private folder that is removed afterwards. If the process is killed, the next one made in `parent` removes it.

    A folder is in use for as long as the lock file beside it is held.
    """
    for lock_file in parent.glob(f"{_SCRATCH_PREFIX}*.lock"):
        with suppress(OSError), _holding(lock_file.with_suffix("")):  # The lock's timeout is an OSError.
            pass
    with _holding(parent / f"{_SCRATCH_PREFIX}{uuid.uuid4().hex}", timeout=-1) as folder:
        folder.mkdir(mode=0o700)
        yield folder


@contextmanager
def _holding(folder: Path, timeout: float = 0) -> Iterator[Path]:
    lock_file = folder.with_suffix(".lock")
    with FileLock(lock_file, timeout=timeout):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):  # Windows keeps an open file, and filelock removes it there.
                lock_file.unlink()


@contextmanager
def whole_file(path: Path, is_private: bool = False) -> Iterator[Path]:
    """A draft path that takes the place of `path` once the block has finished without an error."""
    path = expanded(path)
    try:
        with scratch_folder(path.parent) as folder:
            draft = folder / path.name
            draft.touch()
            like = (path if path.exists() else draft).stat()  # A new file has the umask's mode.
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            _set_permissions(draft, like, is_private)
            draft.replace(path)
    except OSError as error:
        raise WriteError(f"Can't write {path}: {error.strerror or error}.") from None


def _set_permissions(draft: Path, like: os.stat_result, is_private: bool) -> None:
    mode = stat.S_IMODE(like.st_mode) & (_OWNER_ONLY if is_private else 0o777)
    if draft.stat().st_gid != like.st_gid:
        try:
            os.chown(draft, -1, like.st_gid)
        except OSError:  # What the old file allowed its group must not go to another group.
            mode &= ~stat.S_IRWXG
    draft.chmod(mode)


def save_result(path: Path, write: Callable[[Path], object], overwrite: bool = True, is_private: bool = False) -> None:
    """For work that took long. If `path` can't be written, the error names a copy in a private temporary folder."""
    try:
        prepare_output(path, overwrite)
        with whole_file(path, is_private) as draft:
            write(draft)
    except InputError as error:
        try:
            with scratch_folder(Path(tempfile.gettempdir())) as folder:
                write(folder / path.name)
                kept = folder.rename(folder.with_name(f"sparseattn-{uuid.uuid4().hex[:8]}")) / path.name
        except OSError:
            raise WriteError(f"{error} The temporary folder had no room for a copy either.") from None
        raise WriteError(f"{error} The result is kept in {kept}") from None
