"""`sinksparse evaluate`."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
from rich.progress import Progress
from torch.nn.attention import SDPBackend, sdpa_kernel

from sinksparse_plugin.attention.options import Options
from sinksparse_plugin.cli.evaluation import vbench
from sinksparse_plugin.cli.evaluation.metrics import Metric, choose_metrics
from sinksparse_plugin.cli.evaluation.page import render_page
from sinksparse_plugin.cli.media import save_frames
from sinksparse_plugin.cli.pipeline import Generator
from sinksparse_plugin.cli.recipe import Recipe
from sinksparse_plugin.cli.validation import Validator, lowest_density
from sinksparse_plugin.integrations.diffusers.api import apply
from sinksparse_plugin.integrations.diffusers.inference import load_processors
from sinksparse_plugin.masks.calibrated import Masks
from sparseattn_core.cli import print_records, progress_bars, say
from sparseattn_core.devices import choose_device, describe
from sparseattn_core.errors import InputError
from sparseattn_core.outputs import prepare_output, whole_file
from sparseattn_core.prompts import load_prompts

_SIDES = ("dense", "sparse")
# The default is cuDNN or flash attention. A CPU has only the last of these.
NOISE_FLOOR_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Evaluation:
    recipe: Recipe
    masks: Masks | None
    folder: Path
    first_seed: int
    with_lpips: bool
    vbench_environment: Path
    vbench_dimensions: list[str]
    options: dict[str, Any]  # For `apply`.
    target_psnr: float | None

    def run(self, device_name: str | None, force: bool, as_json: bool) -> None:
        prompts, device = load_prompts(self.recipe.test_prompts), choose_device(device_name)
        python = vbench.find_python(self.vbench_environment, self.vbench_dimensions) if self.vbench_dimensions else None
        metrics, files = (
            choose_metrics(self.with_lpips),
            [self.folder / name for name in ("results.json", "index.html")],
        )
        for file in files:
            prepare_output(file, force)
        generator = Generator(self.recipe, device)
        if python and not generator.has_frames:
            raise InputError("VBench scores videos, and this makes images. Leave --vbench out.")
        with progress_bars() as bars:
            if self.target_psnr is not None:
                seeds = list(range(self.first_seed, self.first_seed + len(prompts)))
                validator = Validator(generator, prompts, seeds, self.options, bars)
                self.options["density"] = lowest_density(
                    self.target_psnr, lambda x: validator.check(None, x).psnr, file=sys.stderr
                )
            results = self._compare(generator, prompts, metrics, force, bars)
            self._write(results, *files)  # Before VBench, which may take long.
            if python:
                results["vbench"] = self._vbench(python, results["samples"], str(device), bars)
                self._write(results, *files)
        if as_json:
            say(json.dumps(results, indent=2))
        else:
            _print(results)
            say(f"Wrote {files[1]}, with the outputs side by side, and {files[0]}.")

    def _compare(
        self, generator: Generator, prompts: list[str], metrics: dict[str, Metric], force: bool, bars: Progress
    ) -> dict[str, Any]:
        pipe, suffix = generator.pipe, ".mp4" if generator.has_frames else ".png"
        # Files are named by number, never by prompt.
        suffixes = dict.fromkeys((*_SIDES, "pair"), suffix) | ({"stills": ".png"} if generator.has_frames else {})
        files = [{kind: f"{kind}/{n:04}{suffixes[kind]}" for kind in suffixes} for n in range(len(prompts))]
        for name in (name for names in files for name in names.values()):
            prepare_output(self.folder / name, force)
        generator.compile()
        with apply(pipe, self.masks, **self.options):  # A run of its own, so that the report leaves it out.
            generator.warm_up(bars)
        generator.warm_up(bars)
        sparse = load_processors(pipe, self.masks, **self.options)
        processors, noise_floor = {"dense": pipe.attn_processors, "sparse": sparse}, {}
        samples: list[dict[str, Any]] = []
        for n, prompt in enumerate(bars.track(prompts, description="Prompts")):
            seed, frames, seconds = self.first_seed + n, {}, {}
            for side in _SIDES:
                pipe.set_attn_processor(processors[side])
                frames[side], seconds[side] = generator.timed_frames(prompt, seed, bars, side.capitalize())
            pipe.set_attn_processor(processors["dense"])
            if n == 0:
                # A compiled block would keep the back end that it was compiled with.
                with sdpa_kernel(NOISE_FLOOR_BACKENDS), torch.compiler.set_stance("force_eager"):
                    other, _ = generator.timed_frames(prompt, seed, bars, "Noise floor")
                noise_floor = {name: metric(other, frames["dense"]) for name, metric in metrics.items()}
            scores = {name: metric(frames["sparse"], frames["dense"]) for name, metric in metrics.items()}
            frames["pair"] = np.concatenate([frames[side] for side in _SIDES], axis=2)
            for side in frames:
                save_frames(frames[side], self.folder / files[n][side], generator.fps)
            if generator.has_frames:  # The first, the middle and the last, one above the other.
                stills = frames["pair"][sorted({0, len(frames["pair"]) // 2, len(frames["pair"]) - 1})]
                save_frames(np.concatenate(stills)[None], self.folder / files[n]["stills"], generator.fps)
            sample = {"prompt": prompt, "seed": seed, "scores": scores, "seconds": seconds, "files": files[n]}
            samples.append(
                sample | {"was_calibrated_on": bool(self.masks and prompt in self.masks.header.provenance.prompts)}
            )
        report, (dense_seconds, sparse_seconds) = (
            sparse.report(),
            (sum(s["seconds"][side] for s in samples) for side in _SIDES),
        )
        return {
            "model": self.recipe.model,
            "device": describe(generator.device),
            "settings": (self.masks.settings.model_dump() if self.masks else {"selection": "at run time"})
            | Options(precision=self.options["precision"], int8_qk=self.options["int8_qk"]).rounding(),
            "fp8_linear": self.recipe.fp8_linear,
            "generation": generator.settings(),
            "scheduler": generator.scheduler_settings(),
            **{
                key: getattr(report, key) for key in ("density", "error", "backend", "eight_bit_calls", "dense_reasons")
            },
            "speed_up": dense_seconds / sparse_seconds,
            "mean": {name: mean(sample["scores"][name] for sample in samples) for name in metrics},
            "noise_floor": noise_floor,
            "vbench": {},
            "samples": samples,
        }

    def _vbench(self, python: Path, samples: list[dict[str, Any]], device: str, bars: Progress) -> dict[str, Any]:
        videos = {side: [self.folder / sample["files"][side] for sample in samples] for side in _SIDES}
        return {
            dimension: {side: vbench.score(python, videos[side], dimension, device) for side in _SIDES}
            for dimension in bars.track(self.vbench_dimensions, description="VBench")
        }

    def _write(self, results: dict[str, Any], json_file: Path, page_file: Path) -> None:
        for file, text in ((json_file, json.dumps(results, indent=2)), (page_file, render_page(results, self.folder))):
            with whole_file(file) as draft:
                draft.write_text(text, encoding="utf-8")


def _print(results: dict[str, Any]) -> None:
    def row(name: str, scores: dict[str, float]) -> dict[str, str]:
        return {
            "": name,
            **{key.upper(): f"{value:.1f} dB" if key == "psnr" else f"{value:.4f}" for key, value in scores.items()},
        }

    rows = [row(sample["prompt"], sample["scores"]) for sample in results["samples"]]
    print_records("Against dense", [*rows, row("Mean", results["mean"]), row("Noise floor", results["noise_floor"])])
    print_records(
        "VBench",
        (
            {
                "": name,
                **{
                    side: f"{result['score']:.4f}" if "score" in result else f"failed: {result['failed']}"
                    for side, result in sides.items()
                },
            }
            for name, sides in results["vbench"].items()
        ),
    )
    say(
        f"Density {results['density']:.3f}, back end {results['backend']}, {results['speed_up']:.2f}× as fast as dense."
    )
    if results["fp8_linear"]:
        say("  Both sides had FP8 linear layers.")
    for reason, count in results["dense_reasons"].items():
        say(f"  {count} dense calls: {reason}")
