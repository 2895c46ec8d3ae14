"""KL divergence of sparse decoding from dense, in nats a token, over teacher-forced continuations of text files.

python benchmarks/openattn_quality.py TEXT [TEXT ...]
"""

import copy
import itertools
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor
from transformers import DynamicCache

import openattn_plugin as openattn
from openattn_plugin.adapter import Adapter
from openattn_plugin.commands.chat import Chat
from openattn_plugin.commands.recipe import Recipe
from sparseattn_core.cli import print_records, progress_bars, say
from sparseattn_core.devices import choose_device, describe
from sparseattn_core.text import read_text


def decode(model: Any, cache: Any, token_ids: Tensor) -> Tensor:
    keywords = {Adapter(model).cache_keyword: cache}
    return torch.cat([model(token[None, None], **keywords).logits[0] for token in token_ids]).float()


def divergence(logits: Tensor, dense: Tensor) -> float:
    return (dense.softmax(-1) * (dense.log_softmax(-1) - logits.log_softmax(-1))).sum(-1).mean().item()


@torch.no_grad()
def main(
    texts: list[Path],
    config: str = "smollm2-135m",
    preset: str = "paper",
    context: int = 7000,
    tokens: int = 256,
    budgets: str = "0.01,0.02,0.05,0.1",
    without_proxies: bool = True,
) -> None:
    recipe, device = Recipe.load(config, "openattn").with_method(preset=preset), choose_device(None)
    chat, keywords = Chat(recipe, device), recipe.apply_keywords()
    model, proxy_choices = chat.model, (True, False) if without_proxies else (True,)
    cases = list(itertools.product(map(float, budgets.split(",")), proxy_choices))
    rows = {case: {"budget": f"{case[0]:.0%}", "proxies": "yes" if case[1] else "no"} for case in cases}
    reports: dict[tuple[float, bool], list[openattn.Report]] = {case: [] for case in cases}
    for text in texts:
        token_ids = torch.tensor(chat.tokenizer.encode(read_text(text), verbose=False), device=device)
        if len(token_ids) < context + tokens:
            raise typer.BadParameter(f"{text} has {len(token_ids)} tokens, and {context + tokens} are needed.")
        prompt, continuation, stock = token_ids[:context], token_ids[context : context + tokens], DynamicCache()
        model.base_model(prompt[None], **{Adapter(model).cache_keyword: stock})
        dense = decode(model, stock, continuation)
        with openattn.apply(model, budget=1.0):
            cache = openattn.index(model, prompt)
            gap = (decode(model, copy.deepcopy(cache), continuation) - dense).abs().max()
        say(f"{text.name}: at budget 1.0 the logits differ from stock by at most {gap:.1e}")
        with progress_bars() as bars:
            for budget, proxies in bars.track(cases, description=text.name):
                with openattn.apply(model, **keywords | {"budget": budget, "proxies": proxies}) as run:
                    logits = decode(model, copy.deepcopy(cache), continuation)
                rows[budget, proxies][text.name] = f"{divergence(logits, dense):.4f}"
                reports[budget, proxies].append(run.report())
    for case, own in reports.items():
        rows[case]["rows read"] = f"{sum(report.rows_read for report in own) / len(own):.2%}"
        rows[case]["bytes read in 16 bits"] = f"{sum(report.bytes_read_in_16_bits for report in own) / len(own):.1%}"
    print_records(f"{recipe.model}, preset {preset}, {context} + {tokens} tokens, {describe(device)}", rows.values())


if __name__ == "__main__":
    typer.run(main)
