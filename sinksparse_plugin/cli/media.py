"""Writing frames: arrays of shape (frames, height, width, 3), from 0 to 1."""

from functools import partial
from pathlib import Path

import imageio_ffmpeg
import numpy as np
from diffusers.utils import export_to_gif, export_to_video, numpy_to_pil
from PIL.Image import Image

from sparseattn_core.outputs import save_result

VIDEO_SUFFIXES = (".mp4", ".gif")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def save_frames(frames: np.ndarray, path: Path, fps: int) -> None:
    save_result(path, partial(_write, numpy_to_pil(frames), fps))


def _write(pictures: list[Image], fps: int, path: Path) -> None:
    match path.suffix.lower():
        case ".mp4":
            export_to_video(pictures, str(path), fps=fps, quality=9)
            if _count_frames(path) != len(pictures):  # imageio ignores ffmpeg's exit status.
                raise OSError("ffmpeg wrote only part of the video, as it does on a full disk")
        case ".gif":
            export_to_gif(pictures, str(path), fps=fps)
        case _:
            pictures[0].save(path)


def _count_frames(video: Path) -> int:
    try:
        return imageio_ffmpeg.count_frames_and_secs(str(video))[0]
    except RuntimeError:
        return 0
