"""Fidelity against time for run-time selection, Sol-Attn and Spark-Attn. It needs a GPU and comfy-kitchen.

python -m benchmarks.sinksparse_peers PLOT.png

Fidelity is the PSNR against dense on the embedded models. Time is the operator's at Wan2.1-1.3B's shape, on recorded
inputs. Every method has one density for all steps and layers, and takes the tokens in the model's order.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean

import comfy_kitchen
import torch
import torch.nn.functional as F
import typer
from matplotlib.figure import Figure
from torch import Tensor

import sinksparse_plugin as sinksparse
from benchmarks.sinksparse_quality import Study
from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.attention.handlers import Attender, Heads
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.cli.evaluation.metrics import psnr
from sinksparse_plugin.cli.timing.operator import dense_contenders
from sinksparse_plugin.cli.timing.recording import recorded_inputs
from sinksparse_plugin.cli.timing.selection import error_against_dense
from sparseattn_core.devices import describe, median_seconds

DENSITIES = 0.05, 0.08, 0.15, 0.3, 0.5
PEERS = {"Sol-Attn": {}, "Sol-Attn, 256 exact tokens": {"token_aug": 256}, "Spark-Attn": {"key_order_from": 0}}


def peer_attention(q: Tensor, k: Tensor, v: Tensor, **options: float) -> Tensor:
    """The peers take (batch, tokens, heads, 128)."""
    head_dim = q.shape[3]
    q, k, v = (
        (x if head_dim == 128 else F.pad(x, (0, 128 - head_dim))).transpose(1, 2).contiguous() for x in (q, k, v)
    )
    return comfy_kitchen.sol_attn(q, k, v, scale=head_dim**-0.5, **options)[..., :head_dim].transpose(1, 2)


class Peer(Attender):
    def __init__(self, attention: Callable[..., Tensor]) -> None:
        self.attention = attention

    def attend(self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, heads: Heads) -> Tensor:
        return self.attention(*projections.prepared(None)).transpose(1, 2)

    def note_dense(self, reason: str) -> None:
        raise RuntimeError(f"A call ran dense: {reason}")


@torch.no_grad()
def main(plot: Path) -> None:
    device = torch.device("cuda")
    wan, zimage = (Study(model, 128, f"{model}-test", first_seed=100) for model in ("small-wan", "small-zimage"))
    inputs = recorded_inputs(12, 32_760, 128, device, torch.bfloat16)
    q, k, v = inputs.transpose(2, 3).contiguous().transpose(2, 3)  # In the peers' layout, so that they copy nothing.
    methods = {("Sink-Sparse", d): partial(sinksparse.sparse_attention, density=d) for d in DENSITIES}
    methods |= {(name, d): partial(peer_attention, topk_ratio=d, **x) for name, x in PEERS.items() for d in DENSITIES}
    dense = dense_contenders((q, k, v))
    seconds = median_seconds(dense | {key: partial(work, q, k, v) for key, work in methods.items()}, device, 3, calls=3)
    dense_seconds, rows = min(seconds[name] for name in dense), []

    def fidelity(study: Study, method: str, density: float) -> float:
        if method in PEERS:
            outputs = study.with_rival(Peer(methods[method, density]))
        else:
            with sinksparse.apply(study.pipe, density=density):
                outputs = study.generate(*study.test_set)
        return round(mean(map(psnr, outputs, study.dense)), 2)

    for (method, density), work in methods.items():
        row = {"method": method, "density": density, "ms": round(1e3 * seconds[method, density], 2)}
        row |= {"speed-up": round(dense_seconds / seconds[method, density], 2)}
        row |= {
            "error": round(error_against_dense(work(q, k, v), q, k, v), 3),
            "small-wan": fidelity(wan, method, density),
        }
        if method not in PEERS:  # The peers take no mask for a caption's padding.
            row["small-zimage"] = fidelity(zimage, method, density)
        rows.append(row)
        print(json.dumps(row), flush=True)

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
