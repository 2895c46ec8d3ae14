"""Writing frames: arrays of shape (frames, height, width, 3), from 0 to 1."""

from pathlib import Path

import numpy as np
from diffusers.utils import export_to_gif, export_to_video, numpy_to_pil

from sparseattn_core.outputs import whole_file

VIDEO_SUFFIXES = (".mp4", ".gif")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def save_frames(frames: np.ndarray, path: Path, fps: int) -> None:
    pictures = numpy_to_pil(frames)
    with whole_file(path) as draft:
        match path.suffix.lower():
            case ".mp4":
                export_to_video(pictures, str(draft), fps=fps, quality=9)
            case ".gif":
                export_to_gif(pictures, str(draft), fps=fps)
            case _:
                pictures[0].save(draft)
