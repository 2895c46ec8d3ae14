"""`generate` and `evaluate` on pipelines that have no adapter."""

import json
import subprocess

import imageio.v3 as imageio
import imageio_ffmpeg
import numpy as np
import pytest
import torch

from sinksparse_plugin.cli.app import main
from sinksparse_plugin.cli.loading import load_pipeline
from sinksparse_plugin.cli.recipe import Recipe
from tests.sinksparse import other_pipelines
from tests.support import run_command

LONG_PROMPT = "a cat " * 30  # Qwen-Image drops a prompt's first 34 tokens, which its own template fills.


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    def saved(name):
        if not (folder := tmp_path_factory.getbasetemp() / name).exists():
            torch.manual_seed(0)
            getattr(other_pipelines, f"{name}_pipeline")().save_pretrained(folder)
        return folder

    return saved


def recipe_for(name, folder, path):
    """The bundled recipe, with the tiny model and a small size."""
    recipe = Recipe.load(name, "sinksparse")
    small = {"height": 48, "width": 48, "num_inference_steps": 2} | (
        {"height": 32, "width": 32, "num_frames": 3} if recipe.fps else {}
    )
    changes = {"model": str(folder), "generation": recipe.generation.keywords() | small}
    path.write_text(json.dumps(recipe.model_dump() | changes))
    return path


@pytest.mark.parametrize(
    ("recipe", "name", "suffix"),
    [
        ("flux.1-dev", "flux", "png"),
        ("qwen-image", "qwen_image", "png"),
        ("hunyuanvideo-1.5", "hunyuan_video", "gif"),
        ("ltx-2", "ltx_2", "mp4"),
    ],
)
def test_a_recipe_generates_sparsely_and_its_guidance_has_an_effect(folder_of, tmp_path, capsys, recipe, name, suffix):
    config, outputs = recipe_for(recipe, folder_of(name), tmp_path / "recipe.yaml"), []
    size = ["--height", 96, "--width", 96] if name == "qwen_image" else []
    for guidance in (2, 9):
        options = ["--density", 0.5, "--guidance", guidance, "--out", out := tmp_path / f"{guidance}.{suffix}", *size]
        assert run_command(main, "generate", "--config", config, "--prompt", LONG_PROMPT, *options) == 0
        assert int(capsys.readouterr().out.split("Sink-Sparse: ")[1].split()[0]) >= 4
        outputs.append(imageio.imread(out))
    assert np.array_equal(*outputs) == (name == "flux")  # The tiny Flux has no guidance embedding.
    if name == "ltx_2":
        command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-i", out, "-f", "f32le", "-"]
        assert np.frombuffer(subprocess.check_output(command), np.float32).std() > 0
        assert imageio.immeta(out)["fps"] == 24


def test_evaluate_compares_and_calibrate_gives_advice(folder_of, tmp_path, capsys):
    (prompts := tmp_path / "prompts.txt").write_text("a cat\n")
    options = ["--model", folder_of("flux"), "--height", 48, "--width", 48, "--steps", 2, "--prompts", prompts]
    assert run_command(main, "evaluate", *options, "--density", 0.3, "--out", tmp_path / "results") == 0
    results = json.loads((tmp_path / "results" / "results.json").read_text())
    assert results["density"] == pytest.approx(0.3)
    assert 20 < results["mean"]["psnr"] < results["noise_floor"]["psnr"]
    assert run_command(main, "calibrate", *options, "--out", tmp_path / "masks") == 1
    assert "Use no masks" in capsys.readouterr().err


def test_a_vae_takes_latents_of_another_dtype(folder_of):
    vae, latents = load_pipeline(Recipe(model=str(folder_of("flux"))), torch.device("cpu")).vae, torch.ones(1, 1, 4, 4)
    assert torch.equal(vae.decode(latents.bfloat16()).sample, vae.decode(latents).sample)
