"""What is remembered of the prompt's queries, and the geometry that follows from it.

The geometry M is the queries' second moment. Keys are clustered by their distance under M, which is how differently
queries see them. Queries are kept without RoPE, which is applied for wherever decoding has got to when M is needed.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin.cluster_index.per_sequence import PerSequence, persistent_tensors
from openattn_plugin.cluster_index.rope import Rotation, rotate, rotate_moment
from sparseattn_core.precision import at_least_float32

QUESTION_TOKENS = 32  # A question can't be told from its document, so the prompt's end stands for it.
_SAMPLES = 256
_WINDOW = 512  # The coming positions that the static moment is averaged over.


@dataclass
class QueryMemory(PerSequence):
    """It is never changed in place, so that a failed step can't spoil it."""

    moment_sum: Tensor  # (slots, heads, head dim, head dim)
    count: Tensor  # (slots,): the queries that the sum stands for.
    question: Tensor  # (slots, heads, QUESTION_TOKENS, head dim), with zeros first if there were fewer.
    position_offset: Tensor  # (slots,): the next position less the number of valid tokens.

    @staticmethod
    def shapes(num_slots: int, num_heads: int, head_dim: int) -> dict[str, tuple[int, ...]]:
        moment, question = ((num_slots, num_heads, rows, head_dim) for rows in (head_dim, QUESTION_TOKENS))
        return {"moment_sum": moment, "count": (num_slots,), "question": question, "position_offset": (num_slots,)}

    @classmethod
    def empty(cls, q: Tensor) -> Self:
        with persistent_tensors(q.device):
            shapes = cls.shapes(q.shape[0], q.shape[1], q.shape[3])
            return cls(**{name: at_least_float32(q.new_zeros(shape)) for name, shape in shapes.items()})

    def with_queries(self, q: Tensor, positions: Tensor, valid_mask: Tensor, rotation: Rotation) -> Self:
        """With more queries (slots, heads, tokens, head dim). `valid_mask` ends with the last of them."""
        with persistent_tensors(q.device):
            num_slots, num_heads, num_tokens, head_dim = q.shape
            positions, valid_mask = positions.to(q.device).expand(num_slots, -1), valid_mask.to(q.device)
            seen = valid_mask[:, -num_tokens:].cumsum(-1)
            count = seen[:, -1:]

            numbers = torch.arange(_SAMPLES, device=q.device)
            last = count - QUESTION_TOKENS + numbers[:QUESTION_TOKENS]
            ranks = torch.cat([(2 * numbers + 1) * count // (2 * _SAMPLES), last], dim=1)  # Among the valid queries.
            places = torch.searchsorted(seen, ranks + 1).clamp(max=num_tokens - 1)
            chosen = at_least_float32(q.gather(2, places[:, None, :, None].expand(-1, num_heads, -1, head_dim)))
            plain = rotate(chosen, -positions.gather(1, places)[:, None], rotation)
            sample, question = plain.where(((ranks >= 0) & (ranks < count))[:, None, :, None], 0).split(_SAMPLES, 2)

            older = (last + QUESTION_TOKENS).clamp(max=QUESTION_TOKENS - 1)[:, None, :, None].expand_as(self.question)
            return replace(
                self,
                moment_sum=self.moment_sum + sample.mT @ sample * (count / _SAMPLES)[..., None, None],
                count=self.count + count[:, 0],
                question=question.where(last[:, None, :, None] >= 0, self.question.gather(2, older)),
                position_offset=(positions.amax(-1) + 1 - valid_mask.sum(-1)).to(self.count.dtype),
            )

    def without_last(self, num_tokens: int) -> Self:
        """The last queries would give away tokens that have been cropped."""
        with persistent_tensors(self.question.device):
            return replace(self, question=F.pad(self.question, (0, 0, num_tokens, 0))[:, :, :QUESTION_TOKENS].clone())

    def with_static_moment(self, moment: Tensor) -> Self:
        """With a calibrated moment (heads, head dim, head dim) in place of the prompt's. If it has that, itself."""
        with persistent_tensors(self.count.device):
            moment_sum = moment.to(self.moment_sum) * self.count[:, None, None, None]
        return self if torch.equal(moment_sum, self.moment_sum) else replace(self, moment_sum=moment_sum)

    def geometry(self, slot: int, num_valid: int, rotation: Rotation) -> Tensor:
        """M (heads, head dim, head dim) for the queries that follow `num_valid` tokens."""
        count = self.count[slot].clamp(min=1)
        static = self.moment_sum[slot] / count
        positions = (
            self.position_offset[slot] + num_valid + torch.arange(-QUESTION_TOKENS, _WINDOW, device=count.device)
        )
        question = rotate(self.question[slot], positions[:QUESTION_TOKENS], rotation)
        question_moment = question.mT @ question / count.clamp(max=QUESTION_TOKENS)
        return (rotate_moment(static, positions[QUESTION_TOKENS:], rotation) + question_moment) / 2
