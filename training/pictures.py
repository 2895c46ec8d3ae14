"""Captioned training pictures: a view of a photograph, with up to four balls in its corners."""

import random

import torch
import torch.nn.functional as F
from torch import Tensor

from training.clips import BALL_COLOURS, PHOTOGRAPHS, load_photographs

SIZE = 256
VIEWS = {"seen from afar": 0.9, "seen up close": 0.65}  # The share of the photograph's side that a picture shows.
CORNERS = {
    "top left": (-0.55, -0.55),
    "top right": (0.55, -0.55),
    "bottom left": (-0.55, 0.55),
    "bottom right": (0.55, 0.55),
}
PHRASES = [*PHOTOGRAPHS, *VIEWS, *CORNERS, *BALL_COLOURS, ", with a ball at the"]


class PictureMaker:
    """Draws pictures of shape (3, size, size), with values in [-1, 1]."""

    def __init__(self, device: str, seed: int) -> None:
        self.device = device
        self.random = random.Random(seed)
        self.photographs = load_photographs(320, 320, device)

    def draw(self) -> tuple[Tensor, str]:
        subject, view = self.random.choice(list(PHOTOGRAPHS)), self.random.choice(list(VIEWS))
        x = torch.linspace(-1, 1, SIZE, device=self.device)
        y = x[:, None]
        x0, y0, scale = (self.random.uniform(-0.08, 0.08) for _ in range(3))
        scale = VIEWS[view] + scale / 3
        grid = torch.stack(torch.broadcast_tensors(x0 + scale * x, y0 + scale * y), dim=-1)
        picture = F.grid_sample(self.photographs[subject], grid[None], padding_mode="reflection", align_corners=False)[
            0
        ]
        caption = f"{subject}, {view}"
        for corner in self.random.sample(list(CORNERS), self.random.randint(0, len(CORNERS))):
            colour = self.random.choice(list(BALL_COLOURS))
            x0, y0 = (centre + self.random.uniform(-0.15, 0.15) for centre in CORNERS[corner])
            coverage = (self.random.uniform(18, 28) - torch.hypot(x - x0, y - y0) * SIZE / 2).clamp(0, 1)
            picture = torch.lerp(
                picture, torch.tensor(BALL_COLOURS[colour], device=self.device)[:, None, None], coverage
            )
            caption += f", with a {colour} ball at the {corner}"
        return picture * 2 - 1, caption
