"""Step 1: what is remembered of the prompt's queries, and the geometry that follows from it.

Queries are kept without their rotary position, and are turned to wherever decoding has got to when they are needed.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from openattn_plugin.ops.rotary import rotate, rotate_moment
from openattn_plugin.ops.state import PerSequence, lasting, wide

QUESTION_TOKENS = 32  # A question can't be told from its document, so the prompt's end stands for it.
_SAMPLES = 256
_WINDOW = 512  # The coming positions that the static moment is averaged over.


@dataclass
class QueryMemory(PerSequence):
    moment_sum: Tensor  # (batch, heads, head size, head size)
    count: Tensor  # (batch,): the queries that the sum stands for.
    question: Tensor  # (batch, heads, QUESTION_TOKENS, head size), with zeros first if there were fewer.
    position_offset: Tensor  # (batch,): the next position less the number of real rows.

    @staticmethod
    def shapes(batch: int, heads: int, size: int) -> dict[str, tuple[int, ...]]:
        moment, question = (batch, heads, size, size), (batch, heads, QUESTION_TOKENS, size)
        return {"moment_sum": moment, "count": (batch,), "question": question, "position_offset": (batch,)}

    @classmethod
    def empty(cls, q: Tensor) -> Self:
        with lasting(q.device):
            shapes = cls.shapes(q.shape[0], q.shape[1], q.shape[3])
            return cls(**{name: wide(q.new_zeros(shape)) for name, shape in shapes.items()})

    def observe(self, q: Tensor, positions: Tensor, is_real: Tensor, frequencies: Tensor) -> None:
        """Add queries (batch, heads, tokens, head size). `is_real` covers every row up to the last of them."""
        with lasting(q.device):
            batch, heads, tokens, size = q.shape
            positions, seen = positions.expand(batch, -1), is_real[:, -tokens:].cumsum(-1)
            count = seen[:, -1:]

            steps = torch.arange(_SAMPLES, device=q.device)
            last = count - QUESTION_TOKENS + steps[:QUESTION_TOKENS]
            ranks = torch.cat([(2 * steps + 1) * count // (2 * _SAMPLES), last], dim=1)  # Among the real queries.
            places = torch.searchsorted(seen, ranks + 1).clamp(max=tokens - 1)
            chosen = wide(q.gather(2, places[:, None, :, None].expand(-1, heads, -1, size)))
            unturned = rotate(chosen, -positions.gather(1, places)[:, None], frequencies)
            sample, question = unturned.where(((ranks >= 0) & (ranks < count))[:, None, :, None], 0).split(_SAMPLES, 2)
            self.moment_sum = self.moment_sum + sample.mT @ sample * (count / _SAMPLES)[..., None, None]
            self.count = self.count + count[:, 0]

            older = (last + QUESTION_TOKENS).clamp(max=QUESTION_TOKENS - 1)[:, None, :, None].expand_as(self.question)
            self.question = question.where(last[:, None, :, None] >= 0, self.question.gather(2, older))
            self.position_offset = (positions.amax(-1) + 1 - is_real.sum(-1)).to(self.count.dtype)

    def geometry(self, sequence: int, rows: int, frequencies: Tensor) -> Tensor:
        """M (heads, head size, head size) for the queries after `rows` real rows."""
        count = self.count[sequence].clamp(min=1)
        static = self.moment_sum[sequence] / count
        positions = self.position_offset[sequence] + rows + torch.arange(-QUESTION_TOKENS, _WINDOW, device=count.device)
        question = rotate(self.question[sequence], positions[:QUESTION_TOKENS], frequencies)
        question_moment = question.mT @ question / count.clamp(max=QUESTION_TOKENS)
        return (rotate_moment(static, positions[QUESTION_TOKENS:], frequencies) + question_moment) / 2
