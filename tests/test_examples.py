import re
import runpy
import shutil
from datetime import datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from PIL import Image

import sinksparse_plugin as sinksparse
from sinksparse_plugin.commands.app import main as sinksparse_command
from tests.support import run_command


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / name))["main"]


def test_the_readmes_code_ends_sparse(chat_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    diffusion, decoding = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    for code in (diffusion, decoding.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(chat_model))):
        exec(code, names := {})
        assert names["run"].report().sparse_calls > 0


def test_wan(tmp_path, capsys):
    files = {"masks": tmp_path / "masks.safetensors", "out": tmp_path / "wan.mp4"}
    example("wan.py")(
        model=str(sinksparse.small_model_path("small-wan")), **files, height=96, width=96, frames=5, steps=1
    )
    assert "12 sparse and 0 dense calls" in capsys.readouterr().out
    assert files["out"].stat().st_size


def test_z_image_with_masks_from_the_command(tmp_path, capsys):
    model, masks, out = sinksparse.small_model_path("small-zimage"), tmp_path / "masks.safetensors", tmp_path / "z.png"
    options = ["--config", "z-image-turbo", "--model", model, "--height", 48, "--width", 48, "--steps", 2]
    assert run_command(sinksparse_command, "calibrate", *options, "--out", masks) == 0
    example("z_image.py")(model=str(model), masks=masks, out=out, size=48, steps=2)
    assert "10 sparse and 0 dense calls" in capsys.readouterr().out
    assert Image.open(out).size == (48, 48)


def test_llama(chat_model, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("The ferry leaves at ten. " * 20)
    example("llama.py")(tmp_path / "notes.txt", ["When?", "Where?"], str(chat_model), budget=0.1, max_new_tokens=3)
    assert "8 sparse and 6 dense calls" in capsys.readouterr().out


def test_llamas_saved_index_serves_on_another_day(chat_model, tmp_path, capsys, monkeypatch):
    model = shutil.copytree(chat_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ date_string or strftime_now('%d %b') }}: {{ messages[0].content }}")
    (tmp_path / "notes.txt").write_text("The ferry leaves at ten. " * 20)
    answers = []
    for day in (1, 2):
        clock = SimpleNamespace(now=partial(datetime, 2030, 1, day))
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        example("llama.py")(tmp_path / "notes.txt", ["When?"], str(model), 0.1, 3, tmp_path / "index")
        answers.append(capsys.readouterr().out.partition("OpenAttention")[0])
    assert answers[0] == answers[1]


def test_nothing_tells_users_to_install_the_project_by_name():
    """It is not on PyPI, where its name could be anyone's."""
    root = Path(__file__).parents[1]
    files = [*root.glob("*.md"), *root.glob("docs/*.md"), *root.glob("*_*/**/*.py")]
    assert [file for file in files if re.search(r"(install|Upgrade) \W?sinksparse-", file.read_text("utf-8"))] == []
