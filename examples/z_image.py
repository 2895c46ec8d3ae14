"""A Z-Image picture with Sink-Sparse, switched on by setting the attention processors. Make the masks first:

sinksparse calibrate --config z-image-turbo --out z-image.safetensors
"""

from pathlib import Path

import torch
import typer
from diffusers import ZImagePipeline

import sinksparse_plugin as sinksparse


def main(
    prompt: str = "A lighthouse on a basalt cliff under a winter storm",
    model: str = "Tongyi-MAI/Z-Image-Turbo",
    masks: Path = Path("z-image.safetensors"),
    out: Path = Path("z-image.png"),
    size: int = 2048,
    steps: int = 8,
) -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    pipe = ZImagePipeline.from_pretrained(model, dtype=dtype).to(device)
    if device == "cuda":
        pipe.transformer.compile_repeated_blocks()

    processors = sinksparse.load_processors(pipe, masks)
    pipe.set_attn_processor(processors)
    pipe(prompt, height=size, width=size, num_inference_steps=steps, guidance_scale=0.0).images[0].save(out)
    print(processors.report())


if __name__ == "__main__":
    typer.run(main)
