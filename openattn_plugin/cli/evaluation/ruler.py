"""RULER's tasks, made and scored by lm-eval."""

import importlib.util
import random
import re
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast, set_seed

from openattn_plugin.cli.evaluation.tasks import Case, Question
from sparseattn_core.errors import InputError

_NEEDLES = [f"niah_{kind}_{n}" for kind in ("single", "multikey") for n in (1, 2, 3)]
TASKS = (*_NEEDLES, "niah_multivalue", "niah_multiquery", "vt", "cwe", "fwe", "qa_1", "qa_2")
HARD = ("niah_multikey_2", "niah_multikey_3", "niah_multivalue", "vt", "fwe", "qa_1", "qa_2")
_LM_EVAL_NAMES = {
    **{name: f"ruler_{name}" for name in ("vt", "cwe", "fwe")},
    **{"qa_1": "ruler_qa_squad", "qa_2": "ruler_qa_hotpot"},
}
_ALL_NEEDLES = ("niah_multikey_2", "niah_multikey_3")  # Every line of these is a fact that can be asked for.
_ENDLESS_WHEN_SHORT, _LEAST_TOKENS = ("vt", "cwe"), 2048  # lm-eval tries for ever to make these fit.
_FACT = re.compile(r"^One of the special magic \w+ for (.+) is: (.+)\.$", re.MULTILINE)


def require_lm_eval() -> None:
    if not all(map(importlib.util.find_spec, ("lm_eval", "nltk", "wonderwords"))):
        raise InputError("RULER needs lm-eval. Run `pip install '.[ruler]'` in the checkout, or use --task lookup.")


def ruler_cases(name: str, tokenizer: Any, tokens: int, documents: int, questions: int) -> list[Case]:
    """The first `documents` of lm-eval's samples. Where a sample has other facts to ask for, it gets `questions`."""
    if name in _ENDLESS_WHEN_SHORT and tokens < _LEAST_TOKENS:
        raise InputError(f"{name} needs a --context of at least {_LEAST_TOKENS:,} tokens.")
    task = _load_task(_LM_EVAL_NAMES.get(name, name), tokenizer, tokens)

    def score(sample: dict[str, Any], answer: str) -> float:
        share = float(task.process_results(sample, [answer])[str(tokens)])
        # lm-eval gives the share of the references that are matched. In RULER's QA tasks any one is a right answer.
        return float(share > 0) if name in ("qa_1", "qa_2") else share

    def question_of(sample: dict[str, Any]) -> Question:
        text, most_tokens = sample["input"].rpartition("\n")[2], task.config.generation_kwargs["max_gen_toks"]
        return Question(text, sample["gen_prefix"], most_tokens, partial(score, sample), tuple(sample["outputs"]))

    cases = []
    for sample in list(task.eval_docs)[:documents]:
        others = _other_questions(sample) if name in _ALL_NEEDLES else []
        cases.append(Case(sample["input"].rpartition("\n")[0], list(map(question_of, [sample, *others][:questions]))))
    return cases


def _load_task(name: str, tokenizer: Any, tokens: int) -> Any:
    from lm_eval.tasks import TaskManager

    spec = importlib.util.find_spec("lm_eval.tasks.ruler")
    assert spec is not None
    assert spec.submodule_search_locations
    # lm-eval trusts a tokenizer's remote code, so it gets a copy with none. It prints to standard output.
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer).save_pretrained(folder)
        metadata = {"tokenizer": folder, "max_seq_lengths": [tokens]}
        manager = TaskManager(None, Path(*spec.submodule_search_locations), include_defaults=False, metadata=metadata)
        set_seed(0)  # It draws from the global generators, and a resumed run needs the same samples.
        try:
            return manager.load(name)["tasks"][name]
        except (OSError, LookupError, ValueError) as error:
            reason = " ".join(str(error).split())[:300]
            raise InputError(
                f"lm-eval can't make {name}, which may need a corpus or a longer context: {reason}"
            ) from None


def _other_questions(sample: dict[str, Any]) -> list[dict[str, Any]]:
    facts = _FACT.findall(sample["input"])
    keys = [key for key, _ in facts]
    asked = next(key for key in keys if f" for {key} mentioned" in sample["gen_prefix"])
    others = [(key, value) for key, value in facts if key != asked and keys.count(key) == 1]
    question = sample["input"].rpartition("\n")[2]
    return [
        sample
        | {"input": question.replace(asked, key), "gen_prefix": sample["gen_prefix"].replace(asked, key)}
        | {"outputs": [value]}
        for key, value in random.Random(sample["index"]).sample(others, len(others))
    ]
