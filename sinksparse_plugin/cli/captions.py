"""Dense and sparse frames side by side, each under a caption."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_BAR = 32  # The caption's height in pixels. A multiple of 16 keeps a video's size one that encoders take.


def side_by_side(captioned: dict[str, np.ndarray]) -> np.ndarray:
    """From each caption's frames (frames, height, width, 3), whose values are from 0 to 1."""
    columns = []
    for caption, frames in captioned.items():
        bar, font = Image.new("RGB", (frames.shape[2], _BAR), "black"), ImageFont.load_default(_BAR // 2)
        ImageDraw.Draw(bar).text((bar.width / 2, _BAR / 2), caption, "white", font, anchor="mm")
        bars = np.broadcast_to(np.asarray(bar) / 255, (len(frames), _BAR, *frames.shape[2:]))
        columns.append(np.concatenate([bars, frames], axis=1))
    return np.concatenate(columns, axis=2)
