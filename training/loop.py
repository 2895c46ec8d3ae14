"""A training loop with a time budget."""

import time
from collections import defaultdict
from collections.abc import Callable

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
    def step(self, rate: float) -> None:
        for shape, group in self.by_shape.items():
            gradient = torch.stack([torch.zeros_like(w) if w.grad is None else w.grad for w in group]).flatten(2)
            momentum = self.momentum[shape].lerp_(gradient, 0.05)
            # This scale gives the update the size of an Adam update, so that one rate serves both.
            update = _orthogonalise(gradient.lerp(momentum, 0.95)) * 0.2 * max(gradient.shape[1:]) ** 0.5
            torch._foreach_add_(group, list(update.reshape(-1, *shape)), alpha=-rate)


def train(model: nn.Module, loss_of_batch: Callable[[], Tensor], seconds: float, peak_rate: float) -> None:
    """Train for `seconds`: a short warm-up, then a linear decay to zero."""
    parameters = list(model.parameters())
    matrices = [p for p in parameters if p.ndim > 1 and min(p.flatten(1).shape) >= 8]
    muon = _Muon(matrices)
    adam = torch.optim.Adam([p for p in parameters if not any(p is m for m in matrices)], betas=(0.9, 0.99))
    start, step, losses, next_log = time.monotonic(), 0, [], 0.05
    while (progress := (time.monotonic() - start) / seconds) < 1:
        step += 1
        rate = peak_rate * min(step / 50, 1, (1 - progress) / 0.7)
        loss = loss_of_batch()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        adam.param_groups[0]["lr"] = rate
        adam.step()
        muon.step(rate)
        model.zero_grad()
        losses.append(loss.detach())
        if progress > next_log:
            print(f"{progress:4.0%}  step {step}  loss {torch.stack(losses).mean():.4f}", flush=True)
            losses, next_log = [], next_log + 0.05
