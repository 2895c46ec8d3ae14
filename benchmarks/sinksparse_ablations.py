"""PSNR of run-time selection with the caption as any other tokens, and with a density that varies by layer.

python -m benchmarks.sinksparse_ablations MODEL
"""

import torch
import typer
from torch import Tensor

import sinksparse_plugin as sinksparse
from benchmarks.sinksparse_quality import Study
from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.attention.handlers import Attender, Heads
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.integrations.diffusers.processors import attention_layers


class Plain(Attender):
    """`sparse_attention` on all of a layer's tokens, as an intercepted processor has it."""

    def __init__(self, densities: list[float]) -> None:
        self.densities = densities

    def attend(self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, heads: Heads) -> Tensor:
        return sinksparse.sparse_attention(
            *projections.prepared(None), self.densities[layer], key_mask=key_mask
        ).transpose(1, 2)

    def note_dense(self, reason: str) -> None:
        raise RuntimeError(f"A call ran dense: {reason}")


@torch.no_grad()
def main(model: str) -> None:
    study = Study(model, 128, f"{model}-test", first_seed=100)
    with sinksparse.apply(study.pipe, density=0.15) as run:
        outputs = study.generate(*study.test_set)
    study.record("apply", work := round(run.report().density, 3), outputs)  # An exact caption adds to the density.
    for first, last in dict.fromkeys([(0.15, 0.15), (work, work), (0.2, 0.1), (0.1, 0.2)]):
        densities = torch.linspace(first, last, len(attention_layers(study.pipe.transformer))).tolist()
        study.record(f"no exact tokens, from {first} to {last}", (first + last) / 2, study.with_rival(Plain(densities)))


if __name__ == "__main__":
    typer.run(main)
