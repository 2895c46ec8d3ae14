"""Whole requests through `generate()`, at Llama-3.1-8B's shape with random weights. It needs a GPU.

python -m benchmarks.openattn_requests RECORDING TOKENS [--density 0.2] [--answer 256] [--questions] [--padded]

`openattn bench --recording RECORDING` makes the file. Random weights attend evenly, and would leave the plugin nothing
to read. So a sparse prefill is given its density, and after any prefill the cache gets the recording's keys and values.
"""

import json
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
import typer
from torch import Tensor

import openattn_plugin as openattn
from openattn_plugin.cli.timing.model import model_for
from openattn_plugin.cli.timing.recording import Recording
from openattn_plugin.cli.timing.workload import Workload
from openattn_plugin.integrations.transformers import api
from sparseattn_core.devices import describe, median_seconds

_DEVICE, _DENSE = torch.device("cuda"), {"budget": 1.0}


def _show(**row: Any) -> None:
    print(json.dumps({name: round(x, 3) if isinstance(x, float) else x for name, x in row.items()}), flush=True)


class Requests:
    def __init__(self, recording: Recording, tokens: int) -> None:
        workload = Workload(recording, 1, tokens, None, openattn.Settings.from_preset(), _DEVICE, torch.bfloat16)
        self.tokens, self.model, self.recorded = tokens, model_for(workload), workload.prefilled_layer()
        self.prompt, self.last_run = torch.randint(2, 1000, (1, tokens), device=_DEVICE), None

    def _with_recording(self, cache: Any) -> Any:
        for layer in cache.kv.layers:
            layer.storage.write(0, *self.recorded.storage.read(0, self.tokens))
        cache.kv.commit(replace(cache.kv.state, queries=(self.recorded.queries,) * len(cache.kv.layers)))
        return cache

    def answer(self, options: dict[str, Any], prompt: Tensor, new_tokens: int, cache: Any = None) -> list[float]:
        """It gives the seconds to the first token, and to the last."""
        cache, ends = openattn.OpenAttentionCache() if cache is None else cache, []

        def after_prefill(token_ids: Tensor, scores: Tensor) -> Tensor:
            if not ends:
                torch.cuda.synchronize()
                ends.append(time.perf_counter())
            if token_ids.shape == self.prompt.shape:
                self._with_recording(cache)
            return scores

        torch.cuda.synchronize()
        start = time.perf_counter()
        with openattn.apply(self.model, **options) as self.last_run:
            keywords = {"attention_mask": prompt != 0, "max_new_tokens": new_tokens, "past_key_values": cache}
            self.model.generate(prompt, **keywords, logits_processor=[after_prefill])
        torch.cuda.synchronize()
        return [end - start for end in (*ends, time.perf_counter())]

    def whole(self, density: float, new_tokens: int, rounds: int) -> None:
        ways = _DENSE, {"prefill_density": density}
        times = [[self.answer(options, self.prompt, new_tokens) for options in ways] for _ in range(1 + rounds)][1:]
        (dense_first, dense), (first, ours) = torch.tensor(times).quantile(0.5, dim=0).tolist()
        report = self.last_run.report()
        figures = {"prefill_density": report.prefill_density, "sparse_calls": report.sparse_calls}
        firsts = {"dense_first": dense_first, "first": first, "first_speed_up": dense_first / first}
        wholes = {"dense": dense, "ours": ours, "speed_up": dense / ours}
        _show(tokens=self.tokens, new_tokens=new_tokens, **firsts, **wholes, **figures)

    def questions(self) -> None:
        """Answers of 32 tokens on one index. Each length of question is new, and ours meets it first."""
        prefill, times = api.prefill, []
        with (
            openattn.apply(self.model),
            mock.patch.object(api, "prefill", lambda *x: self._with_recording(prefill(*x))),
        ):
            cache = openattn.index(self.model, self.prompt)
        for length in (7, *range(31, 51)):
            questions = torch.randint(2, 1000, (2, 1, length), device=_DEVICE)
            prompts = (torch.cat([self.prompt, question], dim=1) for question in questions)
            times.append([self.answer(*x, 32, cache)[1] for x in zip(({}, _DENSE), prompts, strict=True)])
        (ours, dense), ratios = map(median, zip(*times[1:], strict=True)), sorted(y / x for x, y in times[1:])
        _show(tokens=self.tokens, question=ours, dense=dense, speed_ups=[round(ratio, 2) for ratio in ratios])

    def padded(self, rounds: int) -> None:
        """A dense prefill of two sequences, with and without padding in one."""
        prompts = {"unpadded": self.prompt.repeat(2, 1), "padded": self.prompt.repeat(2, 1)}
        prompts["padded"][1, :100] = 0
        works = {name: partial(self.answer, _DENSE, prompt, 1) for name, prompt in prompts.items()}
        _show(tokens=self.tokens, **median_seconds(works, _DEVICE, rounds))


def main(
    recording: Path,
    tokens: int,
    density: float = 0.2,
    answer: list[int] | None = None,
    questions: bool = False,
    padded: bool = False,
    rounds: int = 2,
) -> None:
    print(describe(_DEVICE))
    requests = Requests(Recording.load(recording), tokens)
    for new_tokens in answer or (256,):
        requests.whole(density, new_tokens, rounds)
    if questions:
        requests.questions()
    if padded:
        requests.padded(rounds)


if __name__ == "__main__":
    typer.run(main)
