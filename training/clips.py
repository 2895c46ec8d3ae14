"""Captioned training clips: a camera move over a photograph, with a ball that crosses the frame.

The photographs ship with scikit-image. Their credits are in the small model's README.
"""

import random

import skimage.data
import torch
import torch.nn.functional as F
from torch import Tensor

PHOTOGRAPHS = {
    "a cat": skimage.data.chelsea,
    "a cup of coffee": skimage.data.coffee,
    "a rocket on the launch pad": skimage.data.rocket,
    "distant galaxies": skimage.data.hubble_deep_field,
    "a retina": skimage.data.retina,
    "tissue under a microscope": skimage.data.immunohistochemistry,
}
# The change in (x, y, scale) of the camera's window over a whole clip, in half-photographs.
CAMERA_MOVES = {
    "pans left": (-0.4, 0.0, 0.0),
    "pans right": (0.4, 0.0, 0.0),
    "tilts up": (0.0, -0.4, 0.0),
    "tilts down": (0.0, 0.4, 0.0),
    "zooms in": (0.0, 0.0, -0.25),
    "zooms out": (0.0, 0.0, 0.25),
}
BALL_COLOURS = {
    "red": (0.9, 0.1, 0.1),
    "green": (0.1, 0.8, 0.2),
    "blue": (0.1, 0.3, 0.95),
    "yellow": (0.95, 0.9, 0.1),
    "white": (0.95, 0.95, 0.95),
}
BALL_MOVES = {"rolls left": (-1.0, 0.0), "rolls right": (1.0, 0.0), "rises": (0.0, -0.8), "falls": (0.0, 0.8)}
FRAMES, HEIGHT, WIDTH = 33, 160, 224
_WINDOW = 0.72  # The share of the photograph's width that a frame shows.
PHRASES = [*PHOTOGRAPHS, *CAMERA_MOVES, *BALL_COLOURS, *BALL_MOVES, ", the camera a ball"]


def load_photographs(height: int, width: int, device: str) -> dict[str, Tensor]:
    """Each cropped to this shape, and shrunk to it so that sampling a frame does not alias: (1, 3, height, width)."""
    photographs = {}
    for name, load in PHOTOGRAPHS.items():
        image = torch.from_numpy(load()).permute(2, 0, 1)[None].float().to(device) / 255
        rows = min(image.shape[2], image.shape[3] * height // width)
        columns = rows * width // height
        top, left = (image.shape[2] - rows) // 2, (image.shape[3] - columns) // 2
        image = image[:, :, top : top + rows, left : left + columns]
        photographs[name] = F.interpolate(image, (height, width), mode="bilinear", antialias=True)
    return photographs


class ClipMaker:
    """Draws clips of shape (3, frames, height, width), with values in [-1, 1]."""

    def __init__(self, device: str, seed: int) -> None:
        self.device = device
        self.random = random.Random(seed)
        self.photographs = load_photographs(round(HEIGHT / _WINDOW), round(WIDTH / _WINDOW), device)

    def draw(self) -> tuple[Tensor, str]:
        """A random clip and its caption."""
        subject, move = self.random.choice(list(PHOTOGRAPHS)), self.random.choice(list(CAMERA_MOVES))
        time = torch.linspace(-0.5, 0.5, FRAMES, device=self.device)[:, None, None]
        y = torch.linspace(-1, 1, HEIGHT, device=self.device)[:, None]
        x = torch.linspace(-1, 1, WIDTH, device=self.device)

        dx, dy, zoom = CAMERA_MOVES[move]
        x0, y0, scale0 = (self.random.uniform(-0.06, 0.06) for _ in range(3))
        scale = _WINDOW + scale0 / 2 + zoom * time
        grid = torch.stack(torch.broadcast_tensors(x0 + dx * time + scale * x, y0 + dy * time + scale * y), dim=-1)
        photograph = self.photographs[subject].expand(FRAMES, -1, -1, -1)
        clip = F.grid_sample(photograph, grid, padding_mode="reflection", align_corners=False)
        caption = f"{subject}, the camera {move}"

        if self.random.random() < 0.75:
            colour, path = self.random.choice(list(BALL_COLOURS)), self.random.choice(list(BALL_MOVES))
            dx, dy = BALL_MOVES[path]
            x0, y0 = self.random.uniform(-0.4, 0.4), self.random.uniform(-0.4, 0.4)
            distance = torch.hypot((x - x0 - dx * time) * WIDTH / 2, (y - y0 - dy * time) * HEIGHT / 2)
            coverage = (self.random.uniform(14, 20) - distance).clamp(0, 1)[:, None]
            clip = torch.lerp(clip, torch.tensor(BALL_COLOURS[colour], device=self.device)[:, None, None], coverage)
            caption += f", a {colour} ball {path}"
        return clip.transpose(0, 1) * 2 - 1, caption
