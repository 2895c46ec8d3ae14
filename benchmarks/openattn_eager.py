"""Milliseconds a token in an eager forward loop, on four layers of Llama-3.1-8B's shape with random weights.

The host's time for each launch counts here, as it does in `generate()`. It needs a GPU with 60 GB.

python -m benchmarks.openattn_eager
"""

import copy
from functools import partial
from typing import Any

import torch
import typer
from transformers import AutoModelForCausalLM, LlamaConfig

import openattn_plugin as openattn
from openattn_plugin.adapter import Adapter
from sparseattn_core.cli import print_records
from sparseattn_core.devices import choose_device, describe, median_seconds


@torch.no_grad()
def main(tokens: int = 131072, batches: str = "1,4,8,16", layers: int = 4) -> None:
    device, rows = choose_device(None), []
    config = LlamaConfig(num_hidden_layers=layers, num_key_value_heads=8, intermediate_size=14336, vocab_size=1024)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with openattn.apply(model, budget=1.0):
        document = openattn.index(model, torch.randint(1024, (tokens,)))
    for batch in map(int, batches.split(",")):
        cache: Any = copy.deepcopy(document)
        cache.batch_repeat_interleave(batch)
        token_ids = torch.ones(batch, 1, dtype=torch.int64, device=device)
        step, row = partial(model, token_ids, **{Adapter(model).cache_keyword: cache}), {"batch": str(batch)}
        for budget in (1.0, 0.05, 0.01):
            with openattn.apply(model, budget=budget):
                seconds = median_seconds({"step": step}, device, rounds=3, calls=8)["step"]
            row["dense" if budget == 1 else f"{budget:.0%}"] = f"{1e3 * seconds:.2f}"
        rows.append(row)
        del cache, step
    print_records(f"{layers} layers, {tokens} tokens, {describe(device)}", rows)


if __name__ == "__main__":
    typer.run(main)
