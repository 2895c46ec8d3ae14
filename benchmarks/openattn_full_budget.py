"""How far the logits at `budget=1.0` are from stock's, over single steps after a long text.

python -m benchmarks.openattn_full_budget TEXT
"""

from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor
from transformers import DynamicCache

import openattn_plugin as openattn
from openattn_plugin.cli.chat import Chat
from openattn_plugin.cli.recipe import Recipe
from openattn_plugin.integrations.transformers.adapter import Adapter
from sparseattn_core.cli import say
from sparseattn_core.devices import choose_device
from sparseattn_core.text import read_text


@torch.no_grad()
def main(text: Path, config: str = "smollm2-135m", context: int = 7000, tokens: int = 64) -> None:
    chat = Chat(Recipe.load(config, "openattn"), choose_device(None))
    token_ids = torch.tensor([chat.first_tokens(read_text(text), context + tokens, str(text))], device=chat.device)

    def decode(cache: Any) -> Tensor:
        keywords = {Adapter(chat.model).cache_keyword: cache, "logits_to_keep": 1}
        return torch.cat([chat.model(step, **keywords).logits for step in token_ids.split([context] + [1] * tokens, 1)])

    stock = decode(DynamicCache())
    with openattn.apply(chat.model, budget=1.0):
        gap = (decode(openattn.OpenAttentionCache()) - stock).abs().max()
    say(f"The logits differ from stock's by at most {gap:.1e}")


if __name__ == "__main__":
    typer.run(main)
