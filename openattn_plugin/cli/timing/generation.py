"""Time for a token in `generate()`, as the user sees it: stock, and under the plugin, dense and sparse."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache, StaticCache

from openattn_plugin.attention.report import Report
from openattn_plugin.cli.timing.model import fill_stock_cache, model_for, our_cache, prompt_ids
from openattn_plugin.cli.timing.workload import Workload
from openattn_plugin.cluster_index.layout import Budget
from openattn_plugin.integrations.transformers.adapter import Adapter
from openattn_plugin.integrations.transformers.api import apply
from sparseattn_core.devices import require_close

_CHECKED_TOKENS = 5
_STOCK_TOKENS = 32  # Stock has no upkeep, so it is given its median.
_STOCK_BACKENDS = {"stock, flash": SDPBackend.FLASH_ATTENTION, "stock, cuDNN": SDPBackend.CUDNN_ATTENTION}


@dataclass(frozen=True)
class GenerationTiming:
    preset: str
    batch: int
    tokens: int
    milliseconds: dict[str, float]  # A token. Ours are means of all steps but the first, the capture included.
    first_milliseconds: dict[str, float]  # Of the first decode step, which builds the index if a budget is given.
    slowest_milliseconds: dict[str, float]  # Of the others.
    warm_up_seconds: dict[str, float]  # What the first answer lost to compiling, which the compilers' caches shorten.
    bytes_read: float
    terabytes_a_second: dict[str, float]  # Weights and cache, over the whole time of a token.
    relative_error: float  # The largest, of dense against stock and of sparse against eager sparse.
    speed_ups: dict[str, float]
    repaid_after: dict[str, float]  # The tokens after which sparse is ahead, or infinity.


class _Answer(NamedTuple):
    logits: Tensor
    seconds: list[float]  # Of each decode step.
    report: Report | None = None


def _answer(model: Any, prompt: Tensor, cache: Any, steps: int) -> _Answer:
    """A check's tokens are forced, so that a near tie can't part two answers. The clock is read where stock waits."""
    times: list[float] = []

    class Clock:
        def put(self, token_ids: Tensor) -> None:
            times.append(time.perf_counter())

        def end(self) -> None:
            del times[0]  # The prompt's.

    is_check = steps == _CHECKED_TOKENS
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=steps + 1,
        streamer=Clock(),
        logits_processor=[lambda ids, scores: scores.index_fill(1, ids[0, :1], 1e4)] * is_check,
        output_logits=is_check,
        return_dict_in_generate=True,
        **{Adapter(model).cache_keyword: cache},
    )
    return _Answer(torch.stack(output.logits or [prompt[0, 0]]), [end - start for start, end in pairwise(times)])


@torch.no_grad()
def time_generation(workload: Workload, batch: int, steps: int, with_static: bool) -> GenerationTiming:
    """`workload` is of one sequence, which every layer and sequence has a copy of."""
    gc.collect()  # The last shape's model.
    model, prompt, settings = model_for(workload), prompt_ids(workload, batch), workload.settings
    size = workload, batch, len(model.model.layers)

    def stock(make: Callable[[], Any], steps: int) -> _Answer:
        return _answer(model, prompt, fill_stock_cache(make(), *size), steps)

    def ours(budget: Budget, steps: int, compiles: bool = True) -> _Answer:
        with apply(model, budget, compile=compiles, **settings.model_dump()) as run:
            answer = _answer(model, prompt, our_cache(*size), steps)
        if compiles and run.report().replayed_steps < steps // 2:
            raise RuntimeError(f"The steps did not run from graphs, so they were not timed.\n{run.report()}")
        return answer._replace(report=run.report())

    budgets: dict[str, Budget] = {"dense": 1.0, "sparse": workload.budget, "automatic": None}
    checks = {name: ours(budgets[name], _CHECKED_TOKENS) for name in ("dense", "sparse")}
    references = {
        "dense": stock(DynamicCache, _CHECKED_TOKENS),
        "sparse": ours(budgets["sparse"], _CHECKED_TOKENS, False),
    }
    error = max(require_close(checks[name].logits, answer.logits, name) for name, answer in references.items())

    answers, seconds = {name: ours(budget, steps + 1) for name, budget in budgets.items()}, {}
    warm_ups = {
        name: max(sum(answer.seconds[:2]) - sum(answers[name].seconds[:2]), 0) for name, answer in checks.items()
    }
    for name, backend in _STOCK_BACKENDS.items():
        with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
            seconds[name] = statistics.median(stock(DynamicCache, _STOCK_TOKENS).seconds)
    fastest_stock = min(seconds.values())
    if with_static:
        static = stock(lambda: StaticCache(model.config, workload.tokens + _STOCK_TOKENS + 2), _STOCK_TOKENS).seconds
        seconds["stock, static"], warm_ups["stock, static"] = statistics.median(static), sum(static[:3])
        torch.compiler.reset()  # Its graphs hold on to the model and the cache.
    seconds |= {name: statistics.mean(answer.seconds[1:]) for name, answer in answers.items()}

    reports = {name: answers[name].report for name in ("dense", "sparse")}
    shares = {name: report.bytes_read for name, report in reports.items() if report}
    weights = sum(x.nbytes for x in model.parameters()) - model.model.embed_tokens.weight.nbytes
    cache_bytes = 2 * batch * size[2] * workload.k.nbytes
    first = {name: answer.seconds[0] for name, answer in answers.items()}

    def repaid_after(cost: float, rival: float) -> float:
        return cost / (rival - seconds["sparse"]) if rival > seconds["sparse"] else float("inf")

    return GenerationTiming(
        preset=settings.preset,
        batch=batch,
        tokens=workload.tokens,
        milliseconds={name: 1e3 * time for name, time in seconds.items()},
        first_milliseconds={name: 1e3 * time for name, time in first.items()},
        slowest_milliseconds={name: 1e3 * max(answer.seconds[1:]) for name, answer in answers.items()},
        warm_up_seconds=warm_ups,
        bytes_read=shares["sparse"],
        terabytes_a_second={
            name: (weights + share * cache_bytes) / seconds[name] / 1e12 for name, share in shares.items()
        },
        relative_error=error,
        speed_ups={"stock": fastest_stock / seconds["sparse"], "dense": seconds["dense"] / seconds["sparse"]},
        repaid_after={
            "stock": repaid_after(first["sparse"], fastest_stock),
            "dense": repaid_after(max(first["sparse"] - first["dense"], 0), seconds["dense"]),
        },
    )
