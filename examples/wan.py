"""A Wan2.1 video with Sink-Sparse. The first run calibrates and saves the masks; later runs load them."""

from pathlib import Path

import torch
import typer
from diffusers import WanPipeline
from diffusers.utils import export_to_video

import sinksparse_plugin as sinksparse

CALIBRATION_PROMPTS = [
    "A fishing boat rocks in a grey harbour while gulls circle the mast",
    "Close-up of a baker's hands folding dough on a floured table",
    "The camera follows a cyclist through a crowded night market",
    "A herd of horses gallops across a dry plain, seen from above",
]


def main(
    prompt: str = "A cat walks along a garden wall at sunrise",
    model: str = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    masks: Path = Path("wan.safetensors"),
    out: Path = Path("wan.mp4"),
    height: int = 480,
    width: int = 832,
    frames: int = 81,
    steps: int = 50,
) -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    pipe = WanPipeline.from_pretrained(model, dtype={"default": dtype, "vae": torch.float32}).to(device)
    options = {"height": height, "width": width, "num_frames": frames, "num_inference_steps": steps}

    if not masks.exists():
        with sinksparse.Calibration(pipe) as calibration:
            for text in CALIBRATION_PROMPTS:
                pipe(text, **options, output_type="latent")
        calibration.masks(density=0.3).save(masks)

    if device == "cuda":
        pipe.transformer.compile_repeated_blocks()
    with sinksparse.apply(pipe, masks) as run:
        video = pipe(prompt, **options).frames[0]
    export_to_video(video, str(out), fps=16)
    print(run.report())


if __name__ == "__main__":
    typer.run(main)
