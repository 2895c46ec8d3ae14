"""Fidelity against time for run-time selection, Sol-Attn and Spark-Attn. It needs a GPU and comfy-kitchen.

python -m benchmarks.sinksparse_peers PLOT.png

Fidelity is the PSNR against dense on the embedded models. Time is the operator's at Wan2.1-1.3B's shape, on recorded
inputs. A method has one density for all steps, and takes the tokens in the model's order. A peer that is "tuned"
is given what helps calibrated masks: their tiled order, and their five phases' densities. Its time is their mean.
"""

import json
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean

import torch
import typer
from matplotlib.figure import Figure
from torch import Tensor

import sinksparse_plugin as sinksparse
from benchmarks.comfy_kitchen_peers import PEERS, peer_attention
from benchmarks.sinksparse_quality import Study
from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.attention.handlers import Attender, Heads
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.calibration.phases import phase_densities
from sinksparse_plugin.cli.evaluation.metrics import psnr
from sinksparse_plugin.cli.timing.operator import dense_contenders
from sinksparse_plugin.cli.timing.recording import recorded_inputs
from sinksparse_plugin.selection.attention import selection_pattern
from sparseattn_core.block_sparse.auto_precision import with_precision_chosen
from sparseattn_core.devices import describe, median_seconds

DEFAULT = sinksparse.Settings.from_preset()
DENSITIES = 0.05, 0.08, 0.15, 0.3, 0.5


class Peer(Attender):
    def __init__(self, phases: list[Callable[..., Tensor]], num_steps: int) -> None:
        self.phases, self.num_steps, self.levels = phases, num_steps, set()

    def attend(self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, heads: Heads) -> Tensor:
        self.levels.add(call.noise_level)
        attention = self.phases[(len(self.levels) - 1) * len(self.phases) // self.num_steps]
        order = DEFAULT.token_order(call.grid, projections.v) if len(self.phases) > 1 else None
        out = attention(*projections.prepared(order)).transpose(1, 2)
        return out if order is None else out[:, order.argsort()]

    def note_dense(self, reason: str) -> None:
        raise RuntimeError(f"A call ran dense: {reason}")


@torch.no_grad()
def main(plot: Path) -> None:
    device = torch.device("cuda")
    wan, zimage = (Study(model, 128, f"{model}-test", first_seed=100) for model in ("small-wan", "small-zimage"))
    inputs = recorded_inputs(12, 32_760, 128, device, torch.bfloat16)
    q, k, v = inputs.transpose(2, 3).contiguous().transpose(2, 3)  # In the peers' layout, so that they copy nothing.
    ours = sorted((*DENSITIES, 0.2))  # The last is about the peers' best fidelity.
    methods = {("Sink-Sparse", d): [partial(sinksparse.sparse_attention, density=d)] for d in ours}
    for (name, options), density in product(PEERS.items(), DENSITIES):
        methods[name, density] = [partial(peer_attention, topk_ratio=density, **options)]
    for (name, options), density in product(list(PEERS.items())[1:], DENSITIES[2:4]):
        phases = phase_densities([1] * 5, DEFAULT.phase_weights, density, 0.025)
        methods[f"{name}, tuned", density] = [partial(peer_attention, topk_ratio=x, **options) for x in phases]
    methods["Sink-Sparse, blocks of 64", 0.15] = [partial(sinksparse.sparse_attention, block_size=64)]

    def fidelity(study: Study, method: str, density: float) -> float:
        if method.startswith("Sink-Sparse"):
            options = methods[method, density][0].keywords | {"density": density}
            # The models' heads are smaller than the timed ones, so "auto" might choose otherwise for them.
            timed = with_precision_chosen(selection_pattern(options.get("block_size", 128)), q, "triton", density)
            with sinksparse.apply(study.pipe, **options, **timed.rounding()):
                outputs = study.generate(*study.test_set)
        else:
            outputs = study.with_rival(Peer(methods[method, density], study.recipe.generation.num_inference_steps))
        return round(mean(map(psnr, outputs, study.dense)), 2)

    rows = [{"method": name, "density": d, "small-wan": fidelity(wan, name, d)} for name, d in methods]
    for row, (method, density) in zip(rows, methods, strict=True):
        if method.startswith("Sink-Sparse"):  # The peers take no mask for a caption's padding.
            row["small-zimage"] = fidelity(zimage, method, density)

    def five_calls(phases: list[Callable[..., Tensor]]) -> None:
        for attention in phases * (5 // len(phases)):
            attention(q, k, v)

    dense = {name: [lambda *_, work=work: work()] for name, work in dense_contenders((q, k, v)).items()}
    seconds = median_seconds({key: partial(five_calls, x) for key, x in (dense | methods).items()}, device, rounds=3)
    seconds = {key: time / 5 for key, time in seconds.items()}
    dense_seconds = min(seconds[name] for name in dense)
    print(json.dumps({"method": "dense", "ms": round(1e3 * dense_seconds, 2)}))
    for row, key in zip(rows, methods, strict=True):
        row["ms"] = round(1e3 * seconds[key], 2)
        print(json.dumps(row))

    axes = Figure(figsize=(7, 4.5), layout="constrained").subplots()
    for method in dict.fromkeys(row["method"] for row in rows):
        axes.plot(
            *zip(*((x["ms"], x["small-wan"]) for x in rows if x["method"] == method), strict=True), "o-", label=method
        )
    axes.axvline(1e3 * dense_seconds, color="black", linestyle="--", label="dense")
    axes.set(xlabel="ms for 12 × 32,760 tokens", ylabel="PSNR on small-wan, dB", title=describe(device), xlim=0)
    axes.legend()
    axes.figure.savefig(plot)


if __name__ == "__main__":
    typer.run(main)
