"""One layer of Llama-3.1-8B's shape, with the cluster structure of recorded tensors.

Two recorded heads of 64 make one of 128. The text repeats, with noise, up to the length, and the slow rotary
frequencies are slowed by as much, as long-context models have them.
"""

import torch
from torch import Tensor

from openattn_plugin.layer import Context, OpenAttentionLayer, Plan
from openattn_plugin.ops.layout import choose_layout
from openattn_plugin.ops.rotary import rotate
from openattn_plugin.ops.settings import Settings
from openattn_plugin.timing.recording import Recording
from sparseattn_core.backends import choose_backend

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
STEPS = 32  # The decode steps that there are queries, keys and values for.
_NOISE = 0.2  # Of each coordinate's standard deviation.


def _side_by_side(first: Tensor, second: Tensor) -> Tensor:
    """Two heads as one, with each coordinate's rotary partner still half a head away."""
    return torch.stack([first.unflatten(-1, (2, -1)), second.unflatten(-1, (2, -1))], dim=-2).flatten(-3)


class Workload:
    """`q`, `k` and `v` are (batch, heads, rows, head size). The last `STEPS` rows of each follow the prompt."""

    def __init__(
        self,
        recording: Recording,
        batch: int,
        tokens: int,
        budget: float,
        settings: Settings,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.batch, self.tokens, self.device = batch, tokens, device
        queries, keys, values, own = (x.to(device, torch.float32) for x in vars(recording).values())
        recorded, length = torch.arange(keys.shape[2], device=device), tokens + STEPS
        self.frequencies = own.where(own * len(recorded) > 8 * torch.pi, own * min(len(recorded) / tokens, 1)).repeat(2)
        self.positions = torch.arange(length, device=device)
        queries = rotate(queries, -recorded[-queries.shape[2] :], own).flatten(0, 1)
        keys, values = rotate(keys, -recorded, own).flatten(0, 1), values.flatten(0, 1)
        queries = queries[:, -length:].unflatten(0, (len(keys), -1))
        # The first row is the model's sink, and there is only one. The last rows are those before the queries.
        source = ((self.positions - length) % (len(recorded) - 1) + 1).where(self.positions > 0, 0)

        def joined(x: Tensor, sequence: int) -> Tensor:
            first = torch.arange(KV_HEADS, device=device) + sequence * KV_HEADS
            return _side_by_side(x[first % len(x)], x[(first + len(x) // 2 - 1) % len(x)])

        def extended(x: Tensor) -> Tensor:
            return x[:, source] + _NOISE * x.std(1, keepdim=True) * torch.randn(
                KV_HEADS, length, HEAD_SIZE, device=device
            )

        def grouped(x: Tensor) -> Tensor:
            """A recorded group's heads are used again, with the queries of an earlier token, until there are four."""
            heads = [x[:, n % x.shape[1]].roll(n // x.shape[1], dims=1) for n in range(HEADS // KV_HEADS)]
            return torch.stack(heads, dim=1).flatten(0, 1)

        def turned(x: Tensor) -> Tensor:
            return rotate(x, self.positions[-x.shape[1] :], self.frequencies).to(dtype)

        self.q = torch.stack([turned(grouped(joined(queries, n))) for n in range(batch)])
        self.k = torch.stack([turned(extended(joined(keys, n))) for n in range(batch)])
        self.v = torch.stack([extended(joined(values, n)).to(dtype) for n in range(batch)])
        plan = Plan(settings, (choose_layout(tokens, tokens, budget, settings),) * batch)
        backend, _ = choose_backend("auto", self.k, obstacle=settings.kernel_obstacle())
        is_real = torch.ones(batch, length, dtype=torch.bool, device=device)
        self.context = Context(plan, is_real, [length] * batch, self.frequencies, backend)

    def prefilled_layer(self) -> OpenAttentionLayer:
        layer = OpenAttentionLayer()
        layer.update(self.k[:, :, :-STEPS], self.v[:, :, :-STEPS])
        self.observe(layer)
        return layer

    def observe(self, layer: OpenAttentionLayer) -> None:
        positions = self.positions[None, -self.q.shape[2] : -STEPS]
        layer.observe(self.q[:, :, :-STEPS], positions, self.context.is_real, self.frequencies)

    def inputs(self, step: int) -> tuple[Tensor, ...]:
        """The query, key and value of one decode step: (batch, heads, 1, head size)."""
        return tuple(x[:, :, step - STEPS, None].contiguous() for x in (self.q, self.k, self.v))
