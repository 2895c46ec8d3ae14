import io
import sys

from sparseattn_core import cli
from tests.support import run_command


def test_text_neither_drives_the_terminal_nor_breaks_an_ascii_one(monkeypatch):
    app, stdout = cli.make_app(""), io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    app.command()(lambda: cli.say("雨 \x1b[2J"))
    monkeypatch.setattr(sys, "stdout", stdout)
    assert run_command(lambda: cli.run_app(app)) == 0
    assert stdout.buffer.getvalue() == b"\\u96e8 \\x1b[2J\n"
