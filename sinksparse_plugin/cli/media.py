"""Writing frames: arrays of shape (frames, height, width, 3), from 0 to 1."""

import subprocess
from functools import partial
from pathlib import Path
from typing import NamedTuple

import imageio_ffmpeg
import numpy as np
from diffusers.utils import export_to_gif, export_to_video, numpy_to_pil
from PIL.Image import Image

from sparseattn_core.outputs import save_result

VIDEO_SUFFIXES = (".mp4", ".gif")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


class Sound(NamedTuple):
    samples: np.ndarray  # float32 (channels, samples)
    rate: int


def save_frames(frames: np.ndarray, path: Path, fps: int, sound: Sound | None = None) -> None:
    """Only an .mp4 holds the sound."""
    save_result(path, partial(_write, numpy_to_pil(frames), fps, sound))


def _write(pictures: list[Image], fps: int, sound: Sound | None, path: Path) -> None:
    match path.suffix.lower():
        case ".mp4":
            export_to_video(pictures, str(path), fps=fps, quality=9)
            if sound:
                _add_sound(path, sound)
            if _count_frames(path) != len(pictures):  # imageio ignores ffmpeg's exit status.
                raise OSError("ffmpeg wrote only part of the video, as it does on a full disk")
        case ".gif":
            export_to_gif(pictures, str(path), fps=fps)
        case _:
            pictures[0].save(path)


def _add_sound(video: Path, sound: Sound) -> None:
    silent = video.rename(video.with_suffix(".silent"))
    inputs = ["-i", silent, "-f", "f32le", "-ar", sound.rate, "-ac", len(sound.samples), "-i", "-"]
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *inputs, "-c:v", "copy", video]
    result = subprocess.run(list(map(str, command)), input=sound.samples.T.tobytes(), capture_output=True)
    silent.unlink()
    if result.returncode:
        raise OSError(f"ffmpeg could not add the sound: {result.stderr.decode(errors='replace').strip()}")


def _count_frames(video: Path) -> int:
    try:
        return imageio_ffmpeg.count_frames_and_secs(str(video))[0]
    except RuntimeError:
        return 0
