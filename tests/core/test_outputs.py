import os
import signal
import subprocess
import sys

import pytest

from sparseattn_core.outputs import whole_file

_WRITER = """
import pathlib, time
from sparseattn_core import cli
from sparseattn_core.outputs import whole_file

app = cli.make_app("")

@app.command()
def write(path: pathlib.Path):
    with whole_file(path) as draft:
        draft.write_text("half")
        print("writing", flush=True)
        time.sleep(60)

cli.run_app(app)
"""


def write(path, text, **options):
    with whole_file(path, **options) as draft:
        draft.write_text(text)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_write_leaves_nothing_for_long_and_a_live_one_is_left_alone(tmp_path, number):
    write(tmp_path / "a", "old")
    with subprocess.Popen([sys.executable, "-c", _WRITER, tmp_path / "a"], stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write(tmp_path / "b", "other")
        assert [draft.read_text() for draft in tmp_path.glob(".*/a")] == ["half"]
        writer.send_signal(number)
    if number == signal.SIGKILL:
        write(tmp_path / "b", "other")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old", "b": "other"}


@pytest.mark.parametrize(
    ("before", "is_private", "after"),
    [(None, False, 0o644), (None, True, 0o600), (0o600, False, 0o600), (0o440, False, 0o440), (0o644, True, 0o600)],
)
def test_a_mode_is_never_widened(tmp_path, before, is_private, after):
    path, umask = tmp_path / "file", os.umask(0o022)
    try:
        if before:
            path.touch(before)
        write(path, "new", is_private=is_private)
    finally:
        os.umask(umask)
    assert (path.stat().st_mode & 0o777, path.read_text()) == (after, "new")
