"""The commands that let users see what masks are worth: calibrate's check, evaluate and inspect."""

import json
import sys
from unittest import mock

import pytest
import torch
from PIL import Image

import sinksparse_plugin as sinksparse
from sinksparse_plugin.cli.app import main
from sinksparse_plugin.cli.evaluation import vbench
from sinksparse_plugin.cli.pipeline import Generator
from tests.support import run_command

MODEL = ["--model", "small-wan", "--steps", 2, "--device", "cpu"]
CALIBRATE = ["calibrate", *MODEL, "--height", 48, "--width", 64, "--frames", 5, "--block-size", 8]
HOSTILE = "=1+1 <script>alert(1)</script> [/bold] ../x"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masks")
    (folder / "prompts.txt").write_text(f"a cat\na retina\n{HOSTILE}\n")
    options = ["--prompts", folder / "prompts.txt", "--statistics", folder / "statistics"]
    assert run_command(main, *CALIBRATE, *options, "--out", folder / "masks") == 0
    return folder, options


def test_calibrate_stores_the_psnr_that_evaluate_finds_on_the_same_prompts(files, tmp_path, capsys):
    validation = sinksparse.Masks.load(files[0] / "masks").header.validation
    (tmp_path / "same.txt").write_text("\n".join(validation.prompts))
    options = ["--masks", files[0] / "masks", "--prompts", tmp_path / "same.txt", "--seed", validation.seeds[0]]
    assert run_command(main, "evaluate", *MODEL, *options, "--out", tmp_path, "--json") == 0
    results = json.loads(capsys.readouterr().out)
    assert results == json.loads((tmp_path / "results.json").read_text())
    assert validation.seeds == [3, 4]
    assert results["mean"]["psnr"] == pytest.approx(validation.psnr)
    assert results["density"] == pytest.approx(0.3, abs=0.01)
    assert results["mean"]["psnr"] + 20 < results["noise_floor"]["psnr"]
    assert 0.5 < results["mean"]["ssim"] < results["noise_floor"]["ssim"]


@pytest.mark.parametrize(("sparse_seconds", "is_said"), [(1.25, True), (0.5, False)])
def test_calibrate_says_when_there_is_no_gain(files, tmp_path, capsys, sparse_seconds, is_said):
    clock = iter([1.0, sparse_seconds])
    with mock.patch("sinksparse_plugin.cli.pipeline.timed", lambda work, device: (work(), next(clock))):
        assert run_command(main, *CALIBRATE, *files[1], "--checks", 1, "--out", tmp_path / "masks") == 0
    printed = capsys.readouterr().out
    assert (f"{1 / sparse_seconds:.2f}× as fast" in printed, "no gain" in printed) == (True, is_said)


def test_an_interrupted_calibration_resumes_to_the_same_masks(files, tmp_path):
    arguments = [*CALIBRATE, "--prompts", files[0] / "prompts.txt", "--checks", 0, "--out", tmp_path / "masks"]
    run, seeds = Generator.run, []

    def interrupted(self, prompt, seed, *others, **options):
        seeds.append(seed)
        run(self, prompt, seed, *others, **options)
        if seeds == [0, 1]:
            raise KeyboardInterrupt

    with mock.patch.object(Generator, "run", interrupted):
        assert run_command(main, *arguments) != 0
        assert run_command(main, *arguments, "--steps", 3) == 1
        assert run_command(main, *arguments) == 0
    assert seeds == [0, 1, 1, 2]
    assert torch.equal(*(sinksparse.Masks.load(folder / "masks").bits[0] for folder in (tmp_path, files[0])))
    assert list(tmp_path.iterdir()) == [tmp_path / "masks"]


def test_a_target_takes_the_lowest_density_that_reaches_it_from_kept_statistics(files, tmp_path, capsys):
    with mock.patch("sinksparse_plugin.calibration.observer.block_error", side_effect=AssertionError):
        assert (
            run_command(main, *CALIBRATE, *files[1], "--checks", 1, "--target-psnr", 45, "--out", tmp_path / "m") == 0
        )
    masks = sinksparse.Masks.load(tmp_path / "m")
    tries = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("Density")]
    psnr_by_step = {round(32 * float(words[1])): float(words[3]) for words in tries}
    assert masks.header.validation.psnr >= 45 >= psnr_by_step[round(32 * masks.density) - 1]


def test_a_prompt_stays_text_in_the_page_and_a_failed_dimension_has_no_score(files, tmp_path, capsys):
    (tmp_path / "env" / "bin").mkdir(parents=True)
    (tmp_path / "env" / "bin" / "python").symlink_to(sys.executable)  # It has no VBench.
    (tmp_path / "p.txt").write_text(HOSTILE)
    options = ["--masks", files[0] / "masks", "--prompts", tmp_path / "p.txt", "--out", tmp_path / "out"]
    scoring = ["--vbench", "--vbench-env", tmp_path / "env", "--dimension", "dynamic_degree"]
    assert run_command(main, "evaluate", *MODEL, *options, *scoring) == 0
    page, results = ((tmp_path / "out" / name).read_text() for name in ("index.html", "results.json"))
    assert HOSTILE in capsys.readouterr().out
    assert "<script>" not in page
    assert all(text in page for text in ("&lt;script&gt;", "data:video/mp4;base64,", "were calibrated on", "failed: "))
    assert json.loads(results)["vbench"]["dynamic_degree"]["sparse"] == {
        "failed": "ModuleNotFoundError: No module named 'vbench'"
    }


def test_a_vbench_run_that_ends_well_with_no_result_is_a_failure(tmp_path):
    (tmp_path / "python").write_text("#!/bin/sh\n")
    (tmp_path / "python").chmod(0o755)
    assert vbench.score(tmp_path / "python", [], "dynamic_degree", "cpu") == {"failed": "exit status 0, and no result"}


def test_inspect(files, tmp_path, capsys):
    assert run_command(main, "inspect", files[0] / "masks", "--plot", tmp_path / "plot.png", "--layer", 5) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in (HOSTILE, "tiled", "2×6×8", "dB PSNR against dense"))
    assert Image.open(tmp_path / "plot.png").width > 500
    assert run_command(main, "inspect", files[0] / "masks", "--json") == 0
    values = json.loads(capsys.readouterr().out)
    assert torch.tensor(values["sets"][0]["density_by_phase_layer_and_head"]).mean() == pytest.approx(values["density"])
    assert run_command(main, "inspect", files[0] / "masks", "--plot", tmp_path / "other.png", "--layer", 6) == 1
    assert "--layer must be from 0 to 5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["calibrate", "--density", 0.3, "--target-psnr", 30], "only one of"),
        (["calibrate", "--target-psnr", 30, "--checks", 0], "--checks"),
        (["calibrate", "--test-prompts", "small-wan"], "is calibrated on"),
        (["calibrate", "--statistics", "out"], "two files"),
        (["evaluate", "--vbench"], "make vbench"),
        (["evaluate", "--dimension", "beauty"], "no dimension 'beauty'"),
    ],
)
def test_bad_input_is_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert run_command(main, *arguments, "--model", "small-wan", "--out", "out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
