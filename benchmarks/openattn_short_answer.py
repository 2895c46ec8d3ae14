"""A whole request with a long prompt and a short answer, at Llama-3.1-8B's shape with random weights.

python -m benchmarks.openattn_short_answer
"""

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
import typer
from torch.nn.attention import SDPBackend, sdpa_kernel

import openattn_plugin as openattn
from openattn_plugin.cli.timing.model import random_llama
from sparseattn_core.devices import describe, median_seconds


def main(tokens: int = 32768, new_tokens: int = 8) -> None:
    device = torch.device("cuda")
    model = random_llama(device, torch.bfloat16)
    prompt = torch.randint(model.config.vocab_size, (1, tokens), device=device)
    # Stock is fastest with cuDNN for the prompt and FlashAttention for the steps.
    decoding = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]

    def request(switch_on: Any) -> None:
        with switch_on(), ExitStack() as steps:

            def after_prefill(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
                steps.enter_context(sdpa_kernel(decoding))
                return scores

            model.generate(prompt, max_new_tokens=new_tokens, logits_processor=[after_prefill])

    ways = {
        "stock": nullcontext,
        "dense": partial(openattn.apply, model, 1.0),
        "no budget": partial(openattn.apply, model),
        "1%": partial(openattn.apply, model, 0.01),
    }
    seconds = median_seconds({name: partial(request, way) for name, way in ways.items()}, device, rounds=3)
    print(f"{describe(device)}; {tokens:,} tokens, and {new_tokens} more")
    for name, time in seconds.items():
        print(f"{name}: {time:.2f} s, {time / seconds['stock']:.2f} of stock's time")


if __name__ == "__main__":
    typer.run(main)
