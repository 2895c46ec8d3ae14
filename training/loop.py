"""A training loop with a time budget."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz rounds, with the coefficients of the Muon optimiser (Jordan et al., 2024)."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


class _Muon:
    """Orthogonalised momentum. Unlike `torch.optim.Muon` it takes convolutions, and batches equal shapes."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        self.by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for weight in weights:
            self.by_shape[weight.shape].append(weight)
        self.momentum = {shape: torch.stack(group).detach().flatten(2) * 0 for shape, group in self.by_shape.items()}

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        for shape, group in self.by_shape.items():
            gradient = torch.stack([torch.zeros_like(w) if w.grad is None else w.grad for w in group]).flatten(2)
            momentum = self.momentum[shape].lerp_(gradient, 0.05)
            # This scale gives the update the size of an Adam update, so that one rate serves both.
            update = _orthogonalise(gradient.lerp(momentum, 0.95)) * 0.2 * max(gradient.shape[1:]) ** 0.5
            torch._foreach_sub_(group, list((rate * update).reshape(-1, *shape)))


def _captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`step` as a CUDA graph. These models are so small that launching their kernels takes longer than running them."""
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        for _ in range(2):
            step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        loss = step()

    def replay() -> Tensor:
        graph.replay()
        return loss

    return replay


def train(model: nn.Module, batch_losses: list[Callable[[], Tensor]], seconds: float, peak_rate: float) -> None:
    """Train for `seconds` on each loss in turn: a short warm-up, then a linear decay to zero.

    A loss draws its own batch, on the device and always in the same shape.
    """
    parameters = list(model.parameters())
    rate = torch.zeros((), device=parameters[0].device)
    matrices = [p for p in parameters if p.ndim > 1 and min(p.flatten(1).shape) >= 8]
    others = [p for p in parameters if not any(p is m for m in matrices)]
    muon, adam = _Muon(matrices), torch.optim.Adam(others, rate, (0.9, 0.99), fused=True, capturable=rate.is_cuda)

    def step(batch_loss: Callable[[], Tensor]) -> Tensor:
        model.zero_grad()
        loss = batch_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        adam.step()
        muon.step(rate)
        return loss.detach()

    steps = [partial(step, batch_loss) for batch_loss in batch_losses]
    start, losses, next_log = None, [], 0.1
    for count, run in enumerate(itertools.cycle([*map(_captured, steps)] if rate.is_cuda else steps), 1):
        start = start or time.monotonic()
        if (progress := (time.monotonic() - start) / seconds) >= 1:
            return
        rate.fill_(peak_rate * min(count / 50, 1, (1 - progress) / 0.7))
        losses.append(run().item())
        if progress > next_log:
            print(f"{progress:4.0%}  step {count}  loss {statistics.mean(losses):.4f}", flush=True)
            losses, next_log = [], next_log + 0.1
