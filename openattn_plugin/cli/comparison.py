"""Measuring ways to decode against dense decoding, on a document that is read once for all of them."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from rich.progress import Progress
from torch import Tensor

from openattn_plugin.cli.chat import Chat
from openattn_plugin.cli.evaluation.journal import Journal
from openattn_plugin.cli.evaluation.summary import Measurement
from openattn_plugin.cli.evaluation.tasks import Case, Question
from openattn_plugin.cluster_index.layout import Budget
from openattn_plugin.integrations.transformers.adapter import Adapter
from openattn_plugin.integrations.transformers.api import apply, index
from openattn_plugin.integrations.transformers.cache import OpenAttentionCache
from openattn_plugin.kv_cache.rewinding import rewind_by_length
from sparseattn_core.runs import Run

_TOKENS_AT_ONCE = 256  # A step's logits are held for the whole vocabulary.


class Method(NamedTuple):
    name: str
    budget: Budget
    settings: Any  # All else that tells its results from another's, as JSON.
    start: Callable[..., Run]  # Takes the model, and `sparse_questions`.
    has_sparse_prefill: bool = False


DENSE = Method("dense", 1.0, None, partial(apply, budget=1.0))


class Comparison(NamedTuple):
    """A document is read only if some measurement on it isn't in the journal."""

    chat: Chat
    journal: Journal
    bars: Progress

    def _reader(self, document_ids: list[int]) -> Callable[[Method], tuple[OpenAttentionCache, float]]:
        """From a method to the document as its prefill reads it, and that prefill's density."""

        @cache
        def read(is_sparse: bool) -> tuple[OpenAttentionCache, float]:
            start = DENSE.start(self.chat.model, prefill="sparse" if is_sparse else "dense")
            with start as run, self.chat.showing_prefill(len(document_ids), self.bars):
                return index(self.chat.model, document_ids), run.report().prefill_density

        return lambda method: read(method.has_sparse_prefill)

    def _measured(self, method: Method, key: Any, measure: Callable[[Method], Measurement]) -> Measurement:
        if (result := self.journal.get([method[:3], key])) is None:
            self.journal.put([method[:3], key], result := measure(method))
        return result

    def on_text(self, token_ids: list[int], context: int, methods: list[Method]) -> Iterator[Measurement]:
        """For each method, how its next-token distributions differ from dense's after the first `context` tokens."""
        read, model = self._reader(token_ids[:context]), self.chat.model

        @torch.no_grad()
        def forced(method: Method) -> tuple[Tensor, Run]:
            held, _ = read(method)
            rewind_by_length(held.kv, context, num_slots=1)
            with method.start(model, sparse_questions=True) as run:
                steps = torch.tensor([token_ids[context:]], device=self.chat.device).split(_TOKENS_AT_ONCE, dim=1)
                logits = [model(step, **{Adapter(model).cache_keyword: held}).logits[0].cpu() for step in steps]
            return torch.cat(logits).float().log_softmax(-1), run

        dense = cache(lambda: forced(DENSE)[0])

        def measure(method: Method) -> Measurement:
            found, run = forced(method)
            return _reads(run, read(method)[1]) | {
                "divergences": (dense().exp() * (dense() - found)).sum(-1).clamp(min=0).tolist(),
                "agreements": (found.argmax(-1) == dense().argmax(-1)).tolist(),
            }

        return (self._measured(method, [token_ids, context], measure) for method in methods)

    def on_case(self, case: Case, methods: list[Method], sparse_questions: bool) -> Iterator[tuple[int, Measurement]]:
        """Each method's place in the list with its answer, question by question."""
        document_ids = self.chat.document_ids(case.document)
        read = self._reader(document_ids)

        def measure(token_ids: list[int], question: Question, method: Method) -> Measurement:
            def is_done(answer: str) -> bool:
                return all(expected in answer for expected in question.expected)

            held, density = read(method)
            held.kv.truncate(len(document_ids))  # Another method may have read the start of this question.
            with method.start(self.chat.model, sparse_questions=sparse_questions) as run:
                answer = self.chat.answer(token_ids, held, question.most_tokens, is_done, self.bars)
            return _reads(run, density) | {"answer": answer, "score": question.score(answer)}

        for place, method in enumerate(methods):
            for question in case.questions:
                token_ids = self.chat.with_question(document_ids, question.text, question.answer_start)
                key = token_ids, question.most_tokens, question.expected, sparse_questions and method is not DENSE
                yield place, self._measured(method, key, partial(measure, token_ids, question))


def _reads(run: Run, prefill_density: float) -> Measurement:
    report, names = run.report(), ("sparse_calls", "rows_read", "bytes_read_in_16_bits", "backend")
    return {name: getattr(report, name) for name in names} | {"prefill_density": prefill_density}
