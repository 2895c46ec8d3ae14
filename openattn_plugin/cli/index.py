"""`openattn index`."""

from pathlib import Path

from openattn_plugin.cli.chat import Chat
from openattn_plugin.cli.recipe import Recipe
from openattn_plugin.integrations.transformers.api import apply, index
from sparseattn_core.backends import Backend
from sparseattn_core.cli import say
from sparseattn_core.devices import choose_device
from sparseattn_core.errors import InputError
from sparseattn_core.outputs import prepare_output
from sparseattn_core.paths import expanded
from sparseattn_core.text import read_text


def read_document(path: Path) -> str:
    if not (text := read_text(path)).strip():
        raise InputError(f"{path} is empty. Give a document with some text.")
    return text


def run_indexing(recipe: Recipe, document: Path, out: Path, device: str | None, backend: Backend, force: bool) -> None:
    text, keywords = read_document(document), recipe.apply_keywords()
    prepare_output(out, force, document)
    chat = Chat(recipe, choose_device(device))
    token_ids = chat.document_ids(text)
    with apply(chat.model, backend=backend, **keywords), chat.showing_prefill(len(token_ids)):
        cache = index(chat.model, token_ids)
    cache.save(out, overwrite=force)
    say(f"Wrote {out}: {len(token_ids):,} tokens in {expanded(out).stat().st_size / 1e6:.1f} MB.")
