"""`openattn demo`."""

from functools import partial
from pydoc_data.topics import topics

from openattn_plugin.cli.chat import Chat
from openattn_plugin.cli.recipe import Recipe
from openattn_plugin.integrations.transformers.api import apply, index
from sparseattn_core.cli import say
from sparseattn_core.devices import choose_device, describe, timed

_CHARACTERS = 18_000
_PLANTED = "Important: the name of the lighthouse keeper's cat is Marmalade. The ferry to the island leaves at 7:45."
_QUESTIONS = ("What is the name of the lighthouse keeper's cat?", "What does the break statement do?")


def _document() -> str:
    """Part of the language reference that comes with Python, with two facts planted in its middle."""
    text = "\n".join(topics[name] for name in ("break", "continue", "while", "for", "try", "with", "function"))
    paragraphs = text[:_CHARACTERS].split("\n\n")[:-1]
    paragraphs.insert(len(paragraphs) // 2, _PLANTED)
    return "\n\n".join(paragraphs)


def run_demo(budget: float, device_name: str | None) -> None:
    recipe = Recipe.load("smollm2-135m", "openattn").with_options(budget=budget, max_new_tokens=48)
    keywords, device = recipe.apply_keywords(), choose_device(device_name)
    chat = Chat(recipe, device)
    document_ids = chat.document_ids(_document())
    with apply(chat.model, **keywords), chat.showing_prefill(len(document_ids)):
        cache = index(chat.model, document_ids)
    say(f"{recipe.model} on {describe(device)}")
    say(f"The text is {len(document_ids):,} tokens of Python's language reference. Planted in it:\n  {_PLANTED}")
    if device.type == "cuda":  # So that neither way is timed while it compiles.
        for own_budget in (1.0, budget):
            keywords["budget"] = own_budget
            with apply(chat.model, **keywords):
                chat.answer(chat.with_question(document_ids, _QUESTIONS[0]), cache, most_tokens=3)
    for question in _QUESTIONS:
        say(f"\n{question}")
        for label, own_budget in (("Dense", 1.0), ("Sparse", budget)):
            keywords["budget"] = own_budget
            with apply(chat.model, **keywords) as run:
                answer, seconds = timed(partial(chat.answer, chat.with_question(document_ids, question), cache), device)
            report = run.report()
            shares = f"tokens read {report.rows_read:.1%}, bytes read {report.bytes_read:.1%}"
            say(f"  {label} ({shares}, {seconds:.1f} s): {' '.join(answer.split())}")
    say(f"\n{run.report()}")
