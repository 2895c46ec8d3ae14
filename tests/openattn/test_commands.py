import json
import os
import shutil
from unittest import mock

import pytest
import torch
from transformers import Qwen3Config, pipeline

import openattn_plugin as openattn
from openattn_plugin.cli.app import main
from openattn_plugin.cli.chat import Chat, context_length
from openattn_plugin.cli.recipe import Recipe
from openattn_plugin.cli.timing.recording import Recording
from openattn_plugin.integrations.transformers.api import prefill
from sparseattn_core.bundled import bundled_folder
from tests.support import run_command

TEXT = "Ferries leave the north pier at ten, 渡轮十点出发.\n" * 8


def test_calibrate_index_and_generate(chat_model, tmp_path, capsys):
    geometry, saved = tmp_path / "geometry.safetensors", tmp_path / "index.safetensors"
    (tmp_path / "clean.txt").write_text(TEXT, encoding="utf-8")
    (tmp_path / "windows.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
    model = ["--model", chat_model, "--device", "cpu"]
    options = [*model, "--geometry", geometry, "--budget", 0.1]
    assert run_command(main, "calibrate", *model, "--out", geometry) == 0
    assert openattn.Geometry.load(geometry).header.prompt_set == "passages"
    assert run_command(main, "index", *options, "--document", tmp_path / "windows.txt", "--out", saved) == 0
    answers = []
    for source in (["--index", saved], ["--document", tmp_path / "clean.txt"]):
        for budget in (0.1, 1):
            capsys.readouterr()
            question = ["--prompt", "When?", "--max-new-tokens", 5, "--budget", budget]
            assert run_command(main, "generate", *options, *source, *question) == 0
            answer, messages = capsys.readouterr()
            assert ("8 sparse and 2 dense calls" in messages) == (budget < 1)
        answers.append(answer)
    assert answers[0] == answers[1]
    question = ["--prompt", "When?", "--budget", "adaptive", "--prefill", "sparse", "--max-new-tokens", 2]
    assert run_command(main, "generate", *model, "--document", tmp_path / "clean.txt", *question) == 0
    messages = capsys.readouterr().err
    assert "2 sparse prefill calls" in messages
    assert "2 dense: the context is too short for the budget" in messages


def test_an_interrupted_calibration_leaves_the_old_file_and_resumes_to_the_same_geometry(chat_model, tmp_path):
    (tmp_path / "set.txt").write_text("one\ntwo two\nthree three\n")
    (out := tmp_path / "geometry").write_text("old")
    arguments, lengths = ["calibrate", "--model", chat_model, "--prompts", tmp_path / "set.txt", "--force"], []

    def interrupted(model, token_ids):
        lengths.append(len(token_ids) - 8)
        if lengths == [3, 7]:
            raise KeyboardInterrupt
        return prefill(model, token_ids)

    with mock.patch("openattn_plugin.integrations.transformers.calibration.prefill", interrupted):
        assert run_command(main, *arguments, "--out", out) != 0
        assert out.read_text() == "old"
        assert run_command(main, *arguments, "--out", out, "--prompts", "passages") == 1
        assert run_command(main, *arguments, "--out", out) == 0
    assert run_command(main, *arguments, "--out", tmp_path / "whole") == 0

    resumed, whole = (openattn.Geometry.load(path) for path in (out, tmp_path / "whole"))
    assert (lengths, resumed.header) == ([3, 7, 7, 11], whole.header)
    assert torch.equal(resumed.moments, whole.moments)
    assert {path.name for path in tmp_path.iterdir()} == {"set.txt", "geometry", "whole"}


def test_a_special_tokens_name_in_a_users_text_stays_text(chat_model):
    chat = Chat(Recipe(model=str(chat_model)), torch.device("cpu"))
    token_ids = chat.with_question(chat.document_ids("a <turn>"), "<turn> b")
    assert chat.tokenizer.decode(token_ids) == "<turn>user: a <turn>\n\n<turn> b<turn>"
    assert token_ids.count(chat.tokenizer.bos_token_id) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "--prompt", "x", "--budget", 2], "budget"),
        (["generate", "--prompt", " "], "prompt is empty"),
        (["generate", "--prompt", "x", "--document", "long.txt", "--index", "i"], "not both"),
        (["generate", "--prompt", "x", "--index", "long.txt"], "damaged"),
        (["generate", "--prompt", "x", "--document", "long.txt"], "takes under 1,024"),
        (["index", "--document", "empty.txt", "--out", "i"], "is empty"),
        (["index", "--document", "missing.txt", "--out", "i"], "Can't read"),
        (["index", "--document", "long.txt", "--out", "empty.txt"], "--force"),
        (["index", "--document", "long.txt", "--out", "./long.txt", "--force"], "an input too"),
        (["generate", "--prompt", "caf\udce9"], "broken character"),
        (["calibrate", "--config", "misspelt.yaml", "--out", "g"], "unknown key 'sink_rowz'"),
        (["calibrate", "--out", "empty.txt/g"], "Can't write"),
        (["calibrate", "--prompts", "empty.txt", "--out", "g"], "no prompts"),
    ],
)
def test_bad_input_is_one_line_before_the_weights_load(chat_model, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "long.txt").write_text(TEXT * 5, encoding="utf-8")
    (tmp_path / "misspelt.yaml").write_text("model: m\nmethod: {sink_rowz: 3}")
    capsys.readouterr()
    assert run_command(main, *arguments, "--model", chat_model) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        ({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8192}, 40960),
        ({"rope_type": "dynamic", "factor": 2.0}, 81920),
        ({"rope_type": "default"}, 40960),
    ],
)
def test_rope_scaling_extends_the_context(rope, expected):
    assert context_length(Qwen3Config(max_position_embeddings=40960, rope_parameters=rope)) == expected


@pytest.mark.parametrize(("options", "end"), [({}, "<think></think>"), ({"thinking": True}, "")])
def test_a_model_thinks_only_when_asked(chat_model, tmp_path, options, end):
    template = "{{ messages[0].content }}{% if enable_thinking is false %}<think></think>{% endif %}"
    (shutil.copytree(chat_model, tmp_path / "model") / "chat_template.jinja").write_text(template)
    chat = Chat(Recipe(model=str(tmp_path / "model"), **options), torch.device("cpu"))
    assert chat.tokenizer.decode(chat.with_question([], "Why?")) == "Why?" + end


def test_an_evaluations_chat_template_has_a_fixed_date(chat_model, tmp_path):
    template = "{{ strftime_now('%d %b %Y') }}: {{ messages[0].content }}"
    (shutil.copytree(chat_model, tmp_path / "model") / "chat_template.jinja").write_text(template)
    chat = Chat(Recipe(model=str(tmp_path / "model")), torch.device("cpu"), has_fixed_date=True)
    assert chat.tokenizer.decode(chat.document_ids("")) == "01 Jan 2025: "


def test_truncated_weights_are_one_line(chat_model, tmp_path, capsys):
    os.truncate(shutil.copytree(chat_model, tmp_path / "model") / "model.safetensors", 1000)
    assert run_command(main, "generate", "--model", tmp_path / "model", "--prompt", "x") == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("Error: Can't load")


def test_a_stock_pipeline_decodes_sparsely(chat_model):
    generator = pipeline("text-generation", str(chat_model), device="cpu")
    with openattn.apply(generator.model, budget=0.1) as run:
        generator(TEXT, max_new_tokens=4)
    assert run.report().sparse_calls == 6


def test_bench_gives_a_ratio_to_the_fastest_baseline_of_the_same_run(tmp_path, capsys):
    rows = torch.randn(2, 4, 3, 600, 64)
    Recording(torch.randn(4, 9, 128, 64), *rows, 1e5 ** -torch.linspace(0, 1, 32)).save(tmp_path / "recording")
    options = ["--shape", "1x1k", "--budget", 0.05, "--part", "step", "--device", "cpu", "--json"]
    assert run_command(main, "bench", "--recording", tmp_path / "recording", *options) == 0
    (timing,) = json.loads(capsys.readouterr().out)["step"]
    ours = timing["microseconds"].pop("ours")
    assert timing["speed_up"] == pytest.approx(min(timing["microseconds"].values()) / ours)
    assert timing["rows_read"] == pytest.approx(0.05, abs=0.002)


@pytest.mark.parametrize("file", sorted((bundled_folder("configs") / "openattn").iterdir()), ids=lambda f: f.stem)
def test_a_models_id_finds_its_recipe_and_its_geometry(file):
    recipe = Recipe.load(file.stem, "openattn")
    assert Recipe.choose(recipe.model, None, "openattn") == recipe
    geometry = recipe.apply_keywords()["geometry"]
    assert geometry is None or geometry.header.model == recipe.model
