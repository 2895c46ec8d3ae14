"""`openattn evaluate`."""

import hashlib
import importlib.metadata
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from openattn_plugin.cli.chat import Chat
from openattn_plugin.cli.comparison import DENSE, Comparison, Method
from openattn_plugin.cli.evaluation import ruler
from openattn_plugin.cli.evaluation.journal import Journal
from openattn_plugin.cli.evaluation.lookup import lookup_cases
from openattn_plugin.cli.evaluation.plots import plot_quality
from openattn_plugin.cli.evaluation.summary import Measurement, summarise_answers, summarise_texts
from openattn_plugin.cli.evaluation.tasks import Case
from openattn_plugin.cli.index import read_document
from openattn_plugin.cli.recipe import Recipe
from openattn_plugin.cluster_index.layout import Budget
from openattn_plugin.integrations.transformers.api import apply, index
from sparseattn_core.backends import Backend
from sparseattn_core.cli import print_records, progress_bars, say
from sparseattn_core.devices import choose_device, describe
from sparseattn_core.errors import InputError
from sparseattn_core.outputs import prepare_output, whole_file

_QUESTION_TOKENS = 48  # Enough for a lookup question and its answer. RULER counts its own in the context.
_REVISION = "2"  # Raise it when a method's results change, so that stored measurements are made again.
_TASK_SETS = {"hard": ruler.HARD, "ruler": ruler.TASKS}


def methods_of(recipe: Recipe, presets: list[Any], budgets: list[Budget], backend: Backend) -> list[Method]:
    """Each preset at each budget. With no presets, the recipe's."""
    methods = []
    for preset in dict.fromkeys(presets or [None]):
        for budget in dict.fromkeys(budgets):
            keywords = recipe.with_method(preset=preset).with_options(budget=budget).apply_keywords()
            geometry = keywords["geometry"] and hashlib.sha256(keywords["geometry"].moments.numpy()).hexdigest()
            settings = keywords | {"geometry": geometry, "backend": backend}
            start = partial(apply, backend=backend, **keywords)
            methods.append(Method(keywords["preset"], budget, settings, start, recipe.prefill == "sparse"))
    return methods


@dataclass(frozen=True)
class Evaluation:
    recipe: Recipe
    folder: Path
    texts: list[Path]
    tasks: list[str]
    context: int
    tokens: int
    documents: int
    questions: int
    sparse_questions: bool

    def run(self, methods: list[Method], device: str | None, force: bool, as_json: bool) -> None:
        tasks = self._task_names()
        texts = {str(path): read_document(path) for path in self.texts}
        files = self.folder / "results.json", self.folder / "quality.png"
        for file in (*files, self.folder / "measurements" / "any"):
            prepare_output(file, force)
        chat = Chat(self.recipe, choose_device(device), has_fixed_date=True)  # So that a run can resume tomorrow.
        chat.require_room(self.context + self.tokens * bool(texts) - 1)  # The context may be filled whole.
        token_ids = {name: chat.first_tokens(text, self.context + self.tokens, name) for name, text in texts.items()}
        cases = {name: self._cases(name, chat) for name in tasks}
        for case in (case for x in cases.values() for case in x):
            chat.with_question(chat.document_ids(case.document), *case.questions[0][:2])

        for method in methods:  # A wrong geometry or back end is refused here, and not after a document has been read.
            with method.start(chat.model):
                index(chat.model, [0])
        with progress_bars() as bars:
            comparison = Comparison(chat, Journal(self.folder / "measurements", _setup(chat)), bars)
            results = {
                "model": self.recipe.model,
                "device": describe(chat.device),
                "context": self.context,
                "sparse_questions": self.sparse_questions,
                "texts": self._on_texts(comparison, token_ids, methods) if texts else [],
                "tasks": {name: self._on_task(comparison, name, x, [DENSE, *methods]) for name, x in cases.items()},
            }
        with whole_file(files[0]) as draft:
            draft.write_text(json.dumps(results, indent=2), encoding="utf-8")
        with whole_file(files[1]) as draft:
            plot_quality(results).savefig(draft)
        if as_json:
            say(json.dumps(results, indent=2))
        else:
            _print(results, self.recipe.prefill == "sparse")
            say(f"Wrote {files[0]} and {files[1]}.")

    def _task_names(self) -> list[str]:
        chosen = self.tasks or ([] if self.texts else ["lookup"])
        names = list(dict.fromkeys(name for choice in chosen for name in _TASK_SETS.get(choice, [choice])))
        if unknown := [name for name in names if name not in ("lookup", *ruler.TASKS)]:
            known = ", ".join(["lookup", *_TASK_SETS, *ruler.TASKS])
            raise InputError(f"There is no task {unknown[0]!r}. Choose from: {known}.")
        if set(names) - {"lookup"}:
            ruler.require_lm_eval()
        return names

    def _cases(self, name: str, chat: Chat) -> list[Case]:
        """At the model's full context, the documents shrink to leave room for the chat template and the question."""
        room = chat.max_tokens - len(chat.with_question(chat.document_ids("."), "")) - _QUESTION_TOKENS
        sizes = min(self.context, room), self.documents, self.questions
        if name == "lookup":
            return lookup_cases(lambda text: len(chat.encode(text)), *sizes)
        return ruler.ruler_cases(name, chat.tokenizer, *sizes)

    def _on_texts(self, comparison: Comparison, texts: dict[str, list[int]], methods: list[Method]) -> list[Any]:
        by_method: list[dict[str, Measurement]] = [{} for _ in methods]
        bar = comparison.bars.add_task("Texts", total=len(texts) * len(methods))
        for name, token_ids in texts.items():
            for by_text, measurement in zip(
                by_method, comparison.on_text(token_ids, self.context, methods), strict=True
            ):
                by_text[name] = measurement
                comparison.bars.advance(bar)
        return [_named(method) | summarise_texts(x) for method, x in zip(methods, by_method, strict=True)]

    def _on_task(self, comparison: Comparison, name: str, cases: list[Case], methods: list[Method]) -> list[Any]:
        answers: list[list[Measurement]] = [[] for _ in methods]
        bar = comparison.bars.add_task(name, total=sum(len(case.questions) for case in cases) * len(methods))
        for case in cases:
            for place, answer in comparison.on_case(case, methods, self.sparse_questions):
                answers[place].append(answer)
                comparison.bars.advance(bar)
        return [_named(x) | summarise_answers(found, answers[0]) for x, found in zip(methods, answers, strict=True)]


def _setup(chat: Chat) -> list[str]:
    """All that a measurement depends on besides its method and its tokens. A fingerprint would overlook a LoRA."""
    weights = hashlib.sha256()
    for parameter in chat.model.parameters():
        weights.update(
            parameter.detach().flatten()[:: max(parameter.numel() // 997, 1)].float().cpu().contiguous().numpy()
        )
    configs = chat.model.config.to_json_string(), chat.model.generation_config.to_json_string()
    device = describe(chat.device) if chat.device.type == "cuda" else chat.device.type
    return [importlib.metadata.version("sinksparse-openattn"), _REVISION, weights.hexdigest(), *configs, device]


def _named(method: Method) -> dict[str, Any]:
    return {"method": method.name, "budget": method.budget, "settings": method.settings}


def _print(results: dict[str, Any], is_prefill_sparse: bool) -> None:
    def reads(row: dict[str, Any]) -> dict[str, str]:
        shares = {"tokens read": f"{row['rows_read']:.2%}", "bytes in 16 bits": f"{row['bytes_read_in_16_bits']:.1%}"}
        shares |= {"prefill density": f"{row['prefill_density']:.3f}"} if is_prefill_sparse else {}
        budget = row["budget"] if row["budget"] == "adaptive" else f"{100 * row['budget']:.3g}%"
        return {"method": row["method"], "budget": budget, **shares, "back end": row["backend"]}

    def with_interval(row: dict[str, Any], key: str, form: str) -> str:
        low, high = row[f"{key}_interval"]
        return f"{row[key]:{form}} ({low:{form}} to {high:{form}})"

    def text_row(row: dict[str, Any]) -> dict[str, str]:
        parts = {"by text": row["divergence_by_text"].values(), "first to last": row["divergence_by_stretch"]}
        return reads(row) | {
            "tokens": f"{row['tokens']:,}",
            "KL divergence": with_interval(row, "divergence", ".4f"),
            **{name: " ".join(f"{x:.4f}" for x in values) for name, values in parts.items() if len(values) > 1},
            "top-1 agreement": with_interval(row, "agreement", ".1%"),
        }

    def task_row(row: dict[str, Any]) -> dict[str, str]:
        interval = " ({:.1%} to {:.1%})".format(*row["kept_interval"]) if row["kept_interval"] else ""
        return reads(row) | {
            "questions": str(row["questions"]),
            "accuracy": with_interval(row, "accuracy", ".1%"),
            "dense's answers kept": f"{row['kept']} of {row['right_when_dense']}{interval}"
            * (row["method"] != "dense"),
        }

    say(f"{results['model']} at {results['context']:,} tokens on {results['device']}. Intervals are 95%.")
    print_records("Against dense, on the texts", map(text_row, results["texts"]))
    for name, rows in results["tasks"].items():
        print_records(name, map(task_row, rows))
        if rows[0]["accuracy"] < 0.5:
            say("Dense gets under half of these right, so they say little. Try a shorter --context, or another task.")
