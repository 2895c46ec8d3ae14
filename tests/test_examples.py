import re
import runpy
import shutil
from datetime import datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from diffusers import WanPipeline, ZImagePipeline
from diffusers.utils import load_video
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer

import openattn_plugin as openattn
import sinksparse_plugin as sinksparse
from sinksparse_plugin.cli.app import main as sinksparse_command
from tests.support import DEVICE, ON_GPU, run_command


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / name))["main"]


def test_the_readmes_code_ends_sparse(chat_model):
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    diffusion, decoding = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    for code in (diffusion, decoding.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(chat_model))):
        exec(code, names := {})
        assert names["run"].report().sparse_calls > 0


def seeded(work):
    torch.manual_seed(1)
    return work()


def test_wan_writes_the_video_that_its_masks_give(tmp_path, capsys):
    model, masks, out = sinksparse.small_model_path("small-wan"), tmp_path / "masks.safetensors", tmp_path / "wan.mp4"
    run = partial(example("wan.py"), "a cat", str(model), masks, out, height=96, width=96, frames=5, steps=1)
    run()  # It calibrates.
    seeded(run)
    assert capsys.readouterr().out.count("12 sparse and 0 dense calls") == 2
    pipe = seeded(partial(WanPipeline.from_pretrained, model)).to(DEVICE)  # Loading draws random numbers too.
    with sinksparse.apply(pipe, masks):
        expected = pipe("a cat", height=96, width=96, num_frames=5, num_inference_steps=1).frames[0]
    found = np.stack(load_video(str(out))) / 255
    assert found.shape == expected.shape
    assert abs(found - expected).mean() < min(0.03, abs(found - expected[:, ::-1]).mean() / 2)  # MP4 is lossy.


def test_z_image_writes_the_picture_that_the_commands_masks_give(tmp_path, capsys):
    model, masks, out = sinksparse.small_model_path("small-zimage"), tmp_path / "masks.safetensors", tmp_path / "z.png"
    options = ["--config", "z-image-turbo", "--model", model, "--height", 48, "--width", 48, "--steps", 2]
    assert run_command(sinksparse_command, "calibrate", *options, "--out", masks) == 0
    seeded(partial(example("z_image.py"), "a cat", str(model), masks, out, size=48, steps=2))
    assert "10 sparse and 0 dense calls" in capsys.readouterr().out
    pipe = ZImagePipeline.from_pretrained(model, dtype=torch.bfloat16 if ON_GPU else torch.float32).to(DEVICE)
    with sinksparse.apply(pipe, masks):
        expected = seeded(partial(pipe, "a cat", height=48, width=48, num_inference_steps=2, guidance_scale=0.0))
    assert abs(np.asarray(Image.open(out), float) - np.asarray(expected.images[0], float)).mean() < (
        3 if ON_GPU else 0.01
    )


def test_llama_decodes_sparsely_and_at_a_budget_of_one_prints_the_stock_answers(chat_model, tmp_path, capsys):
    (notes := tmp_path / "notes.txt").write_text("The ferry leaves at ten. " * 20)
    example("llama.py")(notes, ["When?", "Where?"], str(chat_model), budget=0.1, max_new_tokens=3)
    assert "8 sparse and 6 dense calls" in capsys.readouterr().out
    example("llama.py")(notes, ["When?", "Where?"], str(chat_model), budget=1.0, max_new_tokens=3)
    tokenizer, expected = AutoTokenizer.from_pretrained(chat_model), ""
    model = AutoModelForCausalLM.from_pretrained(chat_model, dtype=torch.bfloat16 if ON_GPU else torch.float32).to(
        DEVICE
    )
    for question in ("When?", "Where?"):
        turn = [{"role": "user", "content": f"{notes.read_text()}\n\n{question}"}]
        inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt").to(DEVICE)
        expected += (
            tokenizer.decode(model.generate(**inputs, max_new_tokens=3)[0, -3:], skip_special_tokens=True) + "\n"
        )
    assert capsys.readouterr().out.startswith(expected + "OpenAttention")


def test_the_guides_chat_reads_each_turn_once(chat_model):
    guide = (Path(__file__).parents[1] / "docs" / "openattn.md").read_text(encoding="utf-8")
    code = re.findall(r"```python\n(.*?)```", guide.partition("## Stream a chat")[2], re.DOTALL)[0]
    model, tokenizer, lengths = (
        AutoModelForCausalLM.from_pretrained(chat_model),
        AutoTokenizer.from_pretrained(chat_model),
        [],
    )
    tokenizer.chat_template = "{% for turn in messages %}<turn>{{ turn.content }}{% endfor %}<turn>"
    model.get_input_embeddings().register_forward_hook(lambda module, args, output: lengths.append(output.shape[1]))
    names = {"openattn": openattn, "model": model, "tokenizer": tokenizer, "questions": ["Why? " * 120, "When?"]}
    exec(code.replace("256", "3"), names)
    assert (len(names["messages"]), lengths[:3]) == (4, [602, 1, 1])
    assert lengths[3] < 20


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
