import base64
import functools
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import imageio.v3 as imageio
import peft
import pytest
from diffusers import WanPipeline, ZImagePipeline
from PIL import Image

import sinksparse_plugin as sinksparse
from sinksparse_plugin.cli.app import main
from sinksparse_plugin.cli.recipe import Recipe
from sparseattn_core.bundled import bundled_folder
from tests.sinksparse.pipelines import wan
from tests.support import run_command

SMALL = ["--model", "small-wan", "--steps", 2]


@pytest.mark.parametrize(("frames", "name"), [(5, "clip.mp4"), (5, "clip.gif"), (1, "still.png")])
def test_calibrate_and_then_generate_at_the_calibrated_size(tmp_path, capsys, frames, name):
    prompts, masks, out = tmp_path / "prompts.txt", tmp_path / "new" / "masks.safetensors", tmp_path / name
    prompts.write_text("a cat\na retina\n")
    size = ["--height", 96, "--width", 128, "--frames", frames]
    method = ["--preset", "paper", "--density", 0.5, "--checks", 0]
    assert run_command(main, "calibrate", *SMALL, *size, *method, "--prompts", prompts, "--out", masks) == 0
    header = sinksparse.Masks.load(masks).header
    assert (header.provenance.prompts, header.settings.compensation) == (["a cat", "a retina"], "paper")
    assert run_command(main, "generate", *SMALL, "--masks", masks, "--prompt", "a cat", "--out", out) == 0
    assert "12 sparse and 0 dense calls, density 0.5" in capsys.readouterr().out
    assert imageio.imread(out).size == frames * 96 * 128 * 3


def test_a_size_is_added_to_a_file_with_its_settings_and_replaced_only_by_force(tmp_path, capsys):
    (prompts := tmp_path / "prompts.txt").write_text("a cat\n")
    masks, size = tmp_path / "masks", ["--height", 64, "--width", 96]
    calibrate = ["calibrate", *SMALL, *size, "--prompts", prompts, "--checks", 0, "--out", masks]
    assert run_command(main, *calibrate, "--frames", 5, "--preset", "paper", "--block-size", 16, "--density", 0.7) == 0
    first = sinksparse.Masks.load(masks)
    assert run_command(main, *calibrate, "--frames", 9, "--add") == 0
    both = masks.read_bytes()
    assert sinksparse.Masks.load(masks).density == pytest.approx(0.7, abs=0.03)
    for options, message in ((["--frames", 10], "for this size"), (["--frames", 1, "--group-size", 8], "group_size 4")):
        assert run_command(main, *calibrate, "--add", *options) != 0
        assert message in capsys.readouterr().err
    assert masks.read_bytes() == both

    assert run_command(main, *calibrate, "--frames", 9, "--add", "--force", "--density", 0.6) == 0
    found = sinksparse.Masks.load(masks)
    assert [mask_set.grid for mask_set in found.header.sets] == [(2, 8, 12), (3, 8, 12)]
    assert [addition.provenance.density for addition in found.header.additions] == [0.6]
    assert found.bits[0].equal(first.bits[0])
    generate = ["generate", *SMALL, "--masks", masks, "--prompt", "a cat", "--out", tmp_path / "cat.gif"]
    assert run_command(main, *generate, "--frames", 9, "--dense-first-steps", 1, "--dense-layer", 0) == 0
    assert "5 sparse and 7 dense calls" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["calibrate", "--out", "m"], "--model"),
        (["calibrate", "--model", "nowhere", "--out", "m", "--tau", 1.5], "tau"),
        (["calibrate", "--model", "nowhere", "--out", "m", "--prompts", "empty.txt"], "no prompts"),
        (["calibrate", "--model", "nowhere", "--out", "empty.txt"], "--force"),
        (["calibrate", "--config", "misspelt.yaml", "--out", "m"], "unknown key 'generation.hight'"),
        (["calibrate", "--model", ".", "--out", "m"], "Can't load"),
        (["generate", *SMALL, "--masks", "x", "--density", 0.2, "--prompt", "x", "--out", "x.mp4"], "not both"),
        (["generate", *SMALL, "--prompt", "x", "--out", "x.avi", "--dense"], "must end in"),
        (["generate", *SMALL, "--prompt", "x", "--out", "x.mp4", "--masks", "\x1b[2J[/bold]"], r"\x1b[2J[/bold]"),
        (["calibrate", *SMALL, "--prompts", "one.txt", "--out", "one.txt", "--force"], "an input too"),
        (["calibrate", "--model", "nowhere", "--out", "empty.txt/m"], "Can't write"),
        (["calibrate", "--model", "nowhere", "--out", "m", "--density", 0], "density"),
        (["generate", *SMALL, "--prompt", "caf\udce9", "--out", "x.mp4"], "broken character"),
        (["bench", "--shape", "sdxl"], "no shape"),
    ],
)
def test_bad_input_is_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "one.txt").write_text("a cat")
    (tmp_path / "misspelt.yaml").write_text("model: nowhere\ngeneration: {hight: 480}")
    assert run_command(main, *arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_bench_gives_ratios_to_the_baseline_of_the_same_run(capsys):
    assert run_command(main, "bench", "--shape", "small-wan", "--part", "operator", "--device", "cpu", "--json") == 0
    (timing,) = json.loads(capsys.readouterr().out)["operator"]
    times = timing["milliseconds"]
    assert timing["speed_ups"] == pytest.approx({name: times["flash"] / times[name] for name in ("ours", "fused")})
    assert timing["density"] == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("file", sorted((bundled_folder("configs") / "sinksparse").iterdir()), ids=lambda f: f.stem)
def test_a_models_id_finds_its_recipe(file):
    recipe = Recipe.load(file.stem, "sinksparse")
    assert Recipe.choose(recipe.model, None, "sinksparse") == recipe


@pytest.mark.parametrize(
    ("name", "pipeline", "tokens", "layers"),
    [("small-wan", WanPipeline, 5040, 6), ("small-zimage", ZImagePipeline, 4096, 5)],
)
def test_an_embedded_model_is_a_stock_pipeline_within_15_mb_that_its_masks_fit(name, pipeline, tokens, layers):
    folder = sinksparse.small_model_path(name)
    assert sum(file.stat().st_size for file in folder.rglob("*")) <= 15e6
    pipe, keywords = pipeline.from_pretrained(folder), Recipe.load(name, "sinksparse").generation.keywords()
    with sinksparse.apply(pipe, bundled_folder("calibration_masks") / f"{name}.safetensors") as run:
        latents = pipe("a cat", **keywords | {"num_inference_steps": 1}, output_type="latent", return_dict=False)[0]
    assert latents[0, 0].numel() == 4 * tokens
    assert (run.report().sparse_calls, run.report().dense_calls) == (layers, 0)


def test_a_quoted_number_in_a_recipes_scheduler_is_a_number(tmp_path):
    (tmp_path / "r.yaml").write_text("model: m\nscheduler: {flow_shift: '2.5', solver_type: bh1, thresholding: false}")
    expected = {"flow_shift": 2.5, "solver_type": "bh1", "thresholding": False}
    assert Recipe.load(tmp_path / "r.yaml", "sinksparse").scheduler == expected


def test_a_recipes_numbers_are_decimal_and_neither_yes_nor_true_is_one(tmp_path):
    def load(text):
        (tmp_path / "r.yaml").write_text(f"model: m\n{text}")
        return Recipe.load(tmp_path / "r.yaml", "sinksparse")

    recipe = load("compile: no\ngeneration: {height: 0160, negative_prompt: no}")
    assert (recipe.compile, recipe.generation.height, recipe.generation.negative_prompt) == (False, 160, "no")
    for text in ("density: yes", "density: true", "generation: {height: on}", "generation: {num_frames: 1:21}"):
        with pytest.raises(ValueError, match=r"number|integer"):
            load(text)


def test_generate_and_evaluate_run_at_the_steps_guidance_and_scheduler_of_the_masks(tmp_path):
    (tmp_path / "r.yaml").write_text("model: small-wan\nchecks: 0\nprompts: p.txt\nscheduler: {flow_shift: 7.0}")
    (tmp_path / "p.txt").write_text("a cat")
    made = ["--height", 32, "--width", 48, "--frames", 5, "--steps", 3, "--guidance", 2, "--negative-prompt", "a dog"]
    masks, calls, call = tmp_path / "masks", [], WanPipeline.__call__
    assert run_command(main, "calibrate", "--config", tmp_path / "r.yaml", *made, "--out", masks) == 0

    @functools.wraps(call)
    def recorded(pipe, **keywords):
        names = "height", "num_inference_steps", "guidance_scale", "negative_prompt"
        calls.append((*map(keywords.get, names), pipe.scheduler.config.flow_shift))
        return call(pipe, **keywords)

    source = ["--model", "small-wan", "--masks", masks, "--device", "cpu"]
    generate = ["generate", *source, "--prompt", "a cat", "--out", tmp_path / "cat.gif", "--force"]
    with mock.patch.object(WanPipeline, "__call__", recorded):
        for options in ([], ["--dense"], ["--steps", 2, "--negative-prompt", ""]):
            assert run_command(main, *generate, *options) == 0
    assert calls == [(32, 3, 2, "a dog", 7)] * 2 + [(32, 2, 2, None, 7)]

    assert run_command(main, "evaluate", *source, "--prompts", tmp_path / "p.txt", "--out", tmp_path) == 0
    results, page = json.loads((tmp_path / "results.json").read_text()), (tmp_path / "index.html").read_text()
    assert (results["generation"]["num_inference_steps"], results["scheduler"]["flow_shift"]) == (3, 7)
    stills = Image.open(tmp_path / results["samples"][0]["files"]["stills"])
    assert stills.width == 2 * results["generation"]["width"]
    assert base64.b64encode(Path(stills.filename).read_bytes()).decode() in page
    cells = dict(re.findall(r"<td>(\w+)</td><td>(.*?)</td>", page))
    assert (cells["num_inference_steps"], cells["guidance_scale"], cells["flow_shift"]) == ("3", "2.0", "7")


def test_each_of_two_experts_has_a_guidance_scale_and_wans_recipes_have_its_negative_prompt(tmp_path):
    wan("two experts")[0].save_pretrained(tmp_path / "model")
    options = ["--model", tmp_path / "model", "--height", 32, "--width", 48, "--frames", 1, "--steps", 4, "--dense"]
    for scale in (1, 9):
        out = ["--out", tmp_path / f"{scale}.png"]
        assert run_command(main, "generate", *options, "--prompt", "a cat", "--guidance-2", scale, *out) == 0
    assert (imageio.imread(tmp_path / "1.png") != imageio.imread(tmp_path / "9.png")).any()
    for name in ("wan2.1-1.3b", "wan2.1-14b"):
        assert f'"{Recipe.load(name, "sinksparse").generation.negative_prompt}"' in WanPipeline.__call__.__doc__


_WITH_NO_ROOM = """
import pathlib, resource, signal, sys, numpy, tempfile
from sinksparse_plugin.cli.media import save_frames
folder, frames = pathlib.Path(sys.argv[1]), numpy.random.default_rng(0).random((5, 96, 128, 3))
tempfile.tempdir = sys.argv[1]
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
for path in sorted(folder.iterdir()):
    try:
        save_frames(frames, path, 16)
    except ValueError as error:
        print(str(error).split()[0], path.name)
"""


def test_a_write_that_runs_out_of_room_is_an_error_and_leaves_only_the_old_file(tmp_path):
    names = ["a.gif", "b.mp4", "c.png"]
    for name in names:
        (tmp_path / name).write_text("old")
    run = subprocess.run([sys.executable, "-c", _WITH_NO_ROOM, tmp_path], capture_output=True, text=True, check=True)
    assert run.stdout.splitlines() == [f"Can't {name}" for name in names]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(names, "old")


def frames_of(tmp_path, *options):
    out = tmp_path / f"{len(list(tmp_path.iterdir()))}.gif"
    assert run_command(main, "generate", "--prompt", "a cat", "--device", "cpu", "--out", out, *options) == 0
    return imageio.imread(out)


def test_generate_and_evaluate_select_blocks_at_a_density_or_for_a_target(tmp_path, capsys):
    size = [*SMALL, "--height", 128, "--width", 192, "--frames", 17]
    frames_of(tmp_path, *size, "--density", 0.25)
    assert "12 sparse: blocks were selected at run time" in capsys.readouterr().out
    (prompts := tmp_path / "prompts.txt").write_text("a cat\n")
    options = ["--prompts", prompts, "--out", tmp_path / "results", "--device", "cpu", "--json"]
    assert run_command(main, "evaluate", *size, *options, "--target-psnr", 45) == 0
    out, err = capsys.readouterr()
    tries = {
        round(32 * float(density)): float(psnr) for density, psnr in re.findall(r"Density (\S+) gives (\S+) dB", err)
    }
    results = json.loads(out)
    assert results["mean"]["psnr"] >= 45 >= tries[round(32 * results["density"]) - 1]


def test_a_lora_and_a_picture_reach_the_pipeline_and_the_masks_record_them(tmp_path, capsys):
    pipe, _ = wan("image")
    pipe.save_pretrained(tmp_path / "model")
    pipe.transformer.add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    pipe.save_lora_weights(tmp_path / "lora", peft.get_peft_model_state_dict(pipe.transformer))
    lora, model = next((tmp_path / "lora").iterdir()), ["--model", tmp_path / "model", "--steps", 2, "--guidance", 1]
    model += ["--height", 48, "--width", 80, "--frames", 5]
    for colour in ("red", "blue"):
        Image.new("RGB", (80, 48), colour).save(tmp_path / f"{colour}.png")
    red, blue = (["--image", tmp_path / f"{colour}.png"] for colour in ("red", "blue"))
    plain = frames_of(tmp_path, *model, *red)
    assert (frames_of(tmp_path, *model, *red) == plain).all()
    assert (frames_of(tmp_path, *model, *blue) != plain).any()
    assert (frames_of(tmp_path, *model, *red, "--lora", lora) != plain).any()

    (prompts := tmp_path / "prompts.txt").write_text("a cat\n")
    options = ["--lora", lora, "--prompts", prompts, "--checks", 0, "--block-size", 8, "--out", tmp_path / "masks"]
    assert run_command(main, "calibrate", *model, *red, *options) == 0
    assert sinksparse.Masks.load(tmp_path / "masks").header.provenance.generation["lora"] == str(lora)
    for options, message in (
        ([], "Give --image"),
        (["--image", prompts], "as a picture"),
        ([*red, "--lora", prompts], "as a LoRA"),
    ):
        capsys.readouterr()
        assert run_command(main, "generate", *model, *options, "--prompt", "a cat", "--out", tmp_path / "x.gif") != 0
        assert message in capsys.readouterr().err
