"""Decoding from CUDA graphs on trained weights: its divergence from dense, beside that of eager steps. It needs a GPU.

python -m benchmarks.openattn_replay RECIPE TEXT...
"""

import json
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor

import openattn_plugin as openattn
from openattn_plugin.cli.chat import Chat
from openattn_plugin.cli.index import read_document
from openattn_plugin.cli.recipe import Recipe


def _forced(model: Any, token_ids: Tensor, context: int, **options: Any) -> tuple[Tensor, Any]:
    """The log-probabilities that `generate()` sees while it is made to write the text, and the report."""
    with openattn.apply(model, **options) as run:
        output = model.generate(
            token_ids[:, :context],
            attention_mask=torch.ones_like(token_ids[:, :context]),
            max_new_tokens=token_ids.shape[1] - context,
            logits_processor=[lambda ids, scores: scores.index_fill(1, token_ids[:, ids.shape[1]], 1e4)],
            output_logits=True,
            return_dict_in_generate=True,
        )
    return torch.cat(output.logits[1:]).log_softmax(-1), run.report()


def main(recipe: str, texts: list[Path], context: int = 7000, tokens: int = 128) -> None:
    chat = Chat(Recipe.load(recipe, "openattn"), torch.device("cuda"))
    for text in texts:
        token_ids = torch.tensor([chat.first_tokens(read_document(text), context + tokens, str(text))], device="cuda")
        dense, _ = _forced(chat.model, token_ids, context, budget=1.0, compile=False)
        for budget, compiles in ((1.0, True), (0.03, True), (0.03, False), ("adaptive", True), ("adaptive", False)):
            found, report = _forced(chat.model, token_ids, context, budget=budget, compile=compiles)
            figures = {"divergence": (dense.exp() * (dense - found)).sum(-1).mean().item(), "error": report.error}
            row = {"text": text.name, "budget": budget, "replayed_steps": report.replayed_steps}
            print(json.dumps(row | {name: round(x, 5) for name, x in figures.items()}), flush=True)


if __name__ == "__main__":
    typer.run(main)
