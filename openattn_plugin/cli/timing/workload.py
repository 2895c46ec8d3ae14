"""One layer of Llama-3.1-8B's shape, with the cluster structure of recorded tensors.

Two recorded heads of 64 make one of 128. The text repeats, with noise, up to the length, and the slow rotary
frequencies are slowed by as much, as long-context models have them.
"""

import torch
from torch import Tensor

from openattn_plugin.cli.timing.layer import SingleLayer
from openattn_plugin.cli.timing.recording import Recording
from openattn_plugin.cluster_index.layout import Budget
from openattn_plugin.cluster_index.rope import Rotation, rotate
from openattn_plugin.settings import Settings
from sparseattn_core.backends import choose_backend

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
STEPS = 32  # The decode steps that there are queries, keys and values for.
_NOISE = 0.2  # Of each coordinate's standard deviation.


def _side_by_side(first: Tensor, second: Tensor) -> Tensor:
    """Two heads as one, with each coordinate's RoPE partner still half a head away."""
    return torch.stack([first.unflatten(-1, (2, -1)), second.unflatten(-1, (2, -1))], dim=-2).flatten(-3)


class Workload:
    """`q`, `k` and `v` are (batch, heads, tokens, head dim). The last `STEPS` tokens of each follow the prompt."""

    def __init__(
        self,
        recording: Recording,
        batch: int,
        tokens: int,
        budget: Budget,
        settings: Settings,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.batch, self.tokens, self.device = batch, tokens, device
        queries, keys, values, frequencies = (x.to(device, torch.float32) for x in vars(recording).values())
        recorded, length = torch.arange(keys.shape[2], device=device), tokens + STEPS
        self.frequencies = frequencies.where(
            frequencies * len(recorded) > 8 * torch.pi, frequencies * min(len(recorded) / tokens, 1)
        ).repeat(2)
        self.positions = torch.arange(length, device=device)
        queries = rotate(queries, -recorded[-queries.shape[2] :], Rotation(frequencies)).flatten(0, 1)
        keys, values = rotate(keys, -recorded, Rotation(frequencies)).flatten(0, 1), values.flatten(0, 1)
        queries = queries[:, -length:].unflatten(0, (len(keys), -1))
        # The first token is the model's sink, and there is only one. The last tokens are those before the queries.
        source = ((self.positions - length) % (len(recorded) - 1) + 1).where(self.positions > 0, 0)

        def joined(x: Tensor, sequence: int) -> Tensor:
            first = torch.arange(KV_HEADS, device=device) + sequence * KV_HEADS
            return _side_by_side(x[first % len(x)], x[(first + len(x) // 2 - 1) % len(x)])

        def extended(x: Tensor) -> Tensor:
            return x[:, source] + _NOISE * x.std(1, keepdim=True) * torch.randn(
                KV_HEADS, length, HEAD_DIM, device=device
            )

        def grouped(x: Tensor) -> Tensor:
            """A recorded group's heads are used again, with the queries of an earlier token, until there are four."""
            heads = [x[:, n % x.shape[1]].roll(n // x.shape[1], dims=1) for n in range(HEADS // KV_HEADS)]
            return torch.stack(heads, dim=1).flatten(0, 1)

        def with_rope(x: Tensor) -> Tensor:
            return rotate(x, self.positions[-x.shape[1] :], Rotation(self.frequencies)).to(dtype)

        self.q = torch.stack([with_rope(grouped(joined(queries, n))) for n in range(batch)])
        self.k = torch.stack([with_rope(extended(joined(keys, n))) for n in range(batch)])
        self.v = torch.stack([extended(joined(values, n)).to(dtype) for n in range(batch)])
        self.budget, self.settings = budget, settings
        self.backend, _ = choose_backend("auto", self.k, unsupported_reason=settings.unsupported_reason())

    def prompt(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.q[:, :, :-STEPS], self.k[:, :, :-STEPS], self.v[:, :, :-STEPS]

    def prefilled_layer(self) -> SingleLayer:
        valid_mask = torch.ones(self.batch, self.tokens + STEPS, dtype=torch.bool, device=self.device)
        return SingleLayer(
            self.prompt(), valid_mask, Rotation(self.frequencies), self.budget, self.settings, self.backend
        )

    def inputs(self, step: int) -> tuple[Tensor, ...]:
        """The query, key and value of one decode step: (batch, heads, 1, head dim)."""
        return tuple(x[:, :, step - STEPS, None].contiguous() for x in (self.q, self.k, self.v))
